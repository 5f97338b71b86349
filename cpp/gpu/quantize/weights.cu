// Quantizes the columns of experts' weights, and transposes them for the FP8 GEMM. A block takes a
// strip of columns. It goes down to find their scales, and comes back up through the L2 cache.
#include <algorithm>

#include "gpu/quantize/fp8.cuh"
#include "gpu/quantize/quantize.h"
#include "platform/launch.h"

namespace jaxreduce::gpu {
namespace {

constexpr int kStripVectors = 8;  // a line of the cache

// As many rows as a vector has values. A thread transposes them in its registers.
template <class Format>
class Square {
 public:
  using Bits = typename Format::Bits;
  static constexpr int kSide = kValuesPerVector<Format>;

  __device__ void Load(const Bits* corner, int64_t stride) {
    JR_UNROLL for (int i = 0; i < kSide; ++i) {
      rows_[i] = *reinterpret_cast<const Vector*>(corner + i * stride);
    }
  }

  __device__ Vector Column(int column) const {
    constexpr int kPerWord = kSide / 4, kBits = 32 / kPerWord;
    uint32_t words[4] = {};
    JR_UNROLL for (int i = 0; i < kSide; ++i) {
      const uint32_t row[] = {rows_[i].x, rows_[i].y, rows_[i].z, rows_[i].w};
      const Bits value = row[column / kPerWord] >> column % kPerWord * kBits;
      words[i / kPerWord] |= uint32_t{value} << i % kPerWord * kBits;
    }
    return {words[0], words[1], words[2], words[3]};
  }

 private:
  Vector rows_[kSide];
};

// From each thread's maxima to the scales of its columns, in shared memory.
template <int kSide>
__device__ const float* ScalesOf(const float (&maxima)[kSide]) {
  constexpr int kColumns = kStripVectors * kSide;
  __shared__ float of_warps[kMaxThreads / kWarp][kColumns], scales[kColumns];
  const int lane = threadIdx.x % kWarp;
  JR_UNROLL for (int i = 0; i < kSide; ++i) {
    float largest = maxima[i];
    JR_UNROLL for (int lanes = kStripVectors; lanes < kWarp; lanes *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, lanes));
    }
    if (lane < kStripVectors) of_warps[threadIdx.x / kWarp][lane * kSide + i] = largest;
  }
  __syncthreads();
  for (unsigned column = threadIdx.x; column < kColumns; column += blockDim.x) {
    float amax = 0;
    for (unsigned i = 0; i < blockDim.x / kWarp; ++i) amax = fmaxf(amax, of_warps[i][column]);
    scales[column] = DynamicScale(Fp8::kE4M3Fn, Scaling::kPerToken, amax, INFINITY);
  }
  __syncthreads();
  return scales + threadIdx.x % kStripVectors * kSide;
}

template <class Format>
__global__ void __launch_bounds__(kMaxThreads)
    QuantizeWeights(const __grid_constant__ WeightQuantization q) {
  constexpr int kSide = Square<Format>::kSide;
  const int strips = gridDim.x / q.groups, step = blockDim.x / kStripVectors * kSide;
  const int64_t group = blockIdx.x / strips;
  if (q.sizes[group] <= 0) return;
  const int column = (blockIdx.x % strips * kStripVectors + threadIdx.x % kStripVectors) * kSide;
  const auto* top =
      static_cast<const typename Format::Bits*>(q.weights) + group * q.k * q.n + column;

  Square<Format> square;
  float maxima[kSide] = {};
  int row = threadIdx.x / kStripVectors * kSide;
  for (; row < q.k && column < q.n; row += step) {
    square.Load(top + row * q.n, q.n);
    JR_UNROLL for (int i = 0; i < kSide; ++i) maxima[i] = Amax<Format>(square.Column(i), maxima[i]);
  }
  const float* scales = ScalesOf(maxima);
  const int64_t first = group * q.n + column;
  while ((row -= step) >= 0) {
    JR_UNROLL for (int i = 0; i < kSide; ++i) {
      *reinterpret_cast<Codes<Format>*>(q.codes + (first + i) * q.k + row) =
          ToCodes<Format>(Fp8::kE4M3Fn, square.Column(i), DivideBy(scales[i]));
      if (row == 0) q.scales[first + i] = scales[i];
    }
    if (row >= step) square.Load(top + (row - step) * q.n, q.n);
  }
}

}  // namespace

void LaunchQuantize(const WeightQuantization& q, Stream stream) {
  RequireAligned(q.weights, q.codes);
  WithFormat(q.dtype, [&]<class Format>(Format) {
    constexpr int kSide = Square<Format>::kSide;
    const int64_t blocks = q.groups * CeilDiv(q.n, kStripVectors * kSide);
    if (q.k % kSide || q.n % kSide || blocks > INT32_MAX) {
      throw Error("weights with k = ", q.k, " and n = ", q.n, " can't be quantized");
    }
    const int threads = std::min<int64_t>(RoundUp(q.k / kSide * kStripVectors, kWarp), kMaxThreads);
    kKernel<QuantizeWeights<Format>>.Enqueue(q, stream, {static_cast<int>(blocks), dim3(threads)});
  });
}

}  // namespace jaxreduce::gpu
