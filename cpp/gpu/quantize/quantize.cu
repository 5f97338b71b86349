// quantize_fp8. A thread loads all its vectors before it uses one, and keeps them in registers.
#include <algorithm>

#include "gpu/quantize/fp8.cuh"
#include "gpu/quantize/quantize.h"
#include "platform/launch.h"

namespace jaxreduce::gpu {
namespace {

constexpr int kDepth = 8;  // the most vectors that a thread holds
constexpr int kTileThreads = 256;
constexpr int kBusyThreads = 64 << 10;  // launch this many before giving a thread a second vector

struct QuantizeParams {
  Quantization q;
  int depth;  // of a tile, in vectors per thread
  int partials;
  float* maxima;
};

// A row, as vectors with zeros after its end. A ragged one has any length and alignment; the code
// for that is long, and would slow down the start of the other rows' kernels.
template <class Format_, bool kRagged>
class Row {
 public:
  using Format = Format_;

  __device__ Row(const Quantization& q, int64_t row)
      : input_(static_cast<const Bits*>(q.input) + row * q.width),
        codes_(q.codes + row * q.width),
        width_(q.width),
        whole_(kRagged && row * q.width % kValues ? 0 : q.width / kValues) {}

  __device__ int64_t vectors() const { return (width_ + kValues - 1) / kValues; }

  __device__ Vector Load(int64_t i) const {
    if (i < whole_) [[likely]]
      return reinterpret_cast<const Vector*>(input_)[i];
    return kRagged && i < vectors() ? LoadValues(input_ + i * kValues, width_ - i * kValues)
                                    : Vector{};
  }

  __device__ void Store(int64_t i, Codes<Format> codes) const {
    if (!kRagged || i < whole_) [[likely]] {
      reinterpret_cast<Codes<Format>*>(codes_)[i] = codes;
    } else {
      JR_UNROLL for (int v = 0; v < kValues; ++v) {
        if (i * kValues + v < width_) codes_[i * kValues + v] = codes.words[v / 4] >> v % 4 * 8;
      }
    }
  }

 private:
  using Bits = typename Format::Bits;
  static constexpr int kValues = kValuesPerVector<Format>;

  __device__ static Vector LoadValues(const Bits* values, int64_t count) {
    constexpr int kPerWord = kValues / 4;
    uint32_t words[4] = {};
    JR_UNROLL for (int v = 0; v < kValues; ++v) {
      if (v < count) words[v / kPerWord] |= uint32_t{values[v]} << v % kPerWord * 16;
    }
    return {words[0], words[1], words[2], words[3]};
  }

  const Bits* input_;
  uint8_t* codes_;
  int64_t width_;
  int64_t whole_;  // how many of the vectors one instruction can move
};

// This thread's vectors of `depth * blockDim.x` consecutive ones.
template <class Row>
class RowTile {
 public:
  using Format = typename Row::Format;

  __device__ RowTile(const Row& row, int64_t index, int depth)
      : row_(row), first_(index * depth * blockDim.x + threadIdx.x), depth_(depth) {
    JR_UNROLL for (int k = 0; k < kDepth; ++k) {
      if (k < depth_) vectors_[k] = row_.Load(first_ + k * blockDim.x);
    }
  }

  __device__ float Amax(float amax) const {
    JR_UNROLL for (int k = 0; k < kDepth; ++k) {
      if (k == depth_) break;
      amax = gpu::Amax<Format>(vectors_[k], amax);
    }
    return amax;
  }

  template <class Scale>
  __device__ void Store(Fp8 type, Scale scale) const {
    JR_UNROLL for (int k = 0; k < kDepth; ++k) {
      const int64_t i = first_ + k * blockDim.x;
      if (k == depth_ || i >= row_.vectors()) break;
      row_.Store(i, ToCodes<Format>(type, vectors_[k], scale));
    }
  }

 private:
  const Row& row_;
  const int64_t first_;
  const int depth_;
  Vector vectors_[kDepth];
};

// Over the threads with the same threadIdx.y: one warp, or else the whole block.
__device__ float Largest(float value) {
  __shared__ float of_warps[kWarp];
  value = LargestInWarp(value);
  if (blockDim.x == kWarp) return value;
  const unsigned lane = threadIdx.x % kWarp;
  if (lane == 0) of_warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  return LargestInWarp(lane < blockDim.x / kWarp ? of_warps[lane] : 0);
}

// A row of up to kDepth * kMaxThreads vectors is one tile, and so is read once.
template <class Row>
__global__ void __launch_bounds__(kMaxThreads)
    QuantizeTokens(const __grid_constant__ QuantizeParams params) {
  const Quantization& q = params.q;
  using Format = typename Row::Format;
  const int64_t token = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (token >= q.rows) return;
  const Row row(q, token);
  const RowTile<Row> tile(row, 0, params.depth);
  const int64_t rest = params.depth * blockDim.x + threadIdx.x;
  float amax = tile.Amax(0);
  _Pragma("unroll 1") for (int64_t i = rest; i < row.vectors(); i += blockDim.x) {
    amax = Amax<Format>(row.Load(i), amax);
  }
  const float scale = DynamicScale(q.type, Scaling::kPerToken, Largest(amax), *q.parameter);
  if (threadIdx.x == 0) q.scales[token] = scale;
  const DivideBy divide(scale);
  tile.Store(q.type, divide);
  _Pragma("unroll 1") for (int64_t i = rest; i < row.vectors(); i += blockDim.x) {
    row.Store(i, ToCodes<Format>(q.type, row.Load(i), divide));
  }
}

template <class Row>
__global__ void __launch_bounds__(kTileThreads)
    FindMaxima(const __grid_constant__ QuantizeParams params) {
  const Row row(params.q, 0);
  float amax = 0;
  for (int64_t tile = blockIdx.x; tile * params.depth * blockDim.x < row.vectors();
       tile += gridDim.x) {
    amax = RowTile<Row>(row, tile, params.depth).Amax(amax);
  }
  amax = Largest(amax);
  if (threadIdx.x == 0) params.maxima[blockIdx.x] = amax;
}

// It goes backwards, to start on what the kernel before it left in the L2 cache.
template <class Row>
__global__ void __launch_bounds__(kTileThreads)
    QuantizeTensor(const __grid_constant__ QuantizeParams params) {
  const Quantization& q = params.q;
  const Row row(q, 0);
  const RowTile<Row> tile(row, gridDim.x - 1 - blockIdx.x, params.depth);
  float scale = *q.parameter;
  if (q.scaling == Scaling::kPerTensor) {
    float amax = 0;
    for (int i = threadIdx.x; i < params.partials; i += blockDim.x)
      amax = fmaxf(amax, params.maxima[i]);
    scale = DynamicScale(q.type, q.scaling, Largest(amax), scale);
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) *q.scales = scale;
  tile.Store(q.type, [inverse = 1 / scale](float value) { return value * inverse; });
}

template <class Row>
void LaunchForRows(const Quantization& q, float* maxima, Stream stream) {
  const int64_t vectors = CeilDiv(q.width, kValuesPerVector<typename Row::Format>);
  int64_t depth = std::clamp<int64_t>(q.rows * vectors / kBusyThreads, 1, kDepth);
  if (q.scaling == Scaling::kPerToken) {
    const int threads = std::min<int64_t>(RoundUp(CeilDiv(vectors, depth), kWarp), kMaxThreads);
    const int tokens = threads == kWarp ? 4 : 1;  // in a block
    depth = std::min<int64_t>(CeilDiv(vectors, threads), kDepth);
    return kKernel<QuantizeTokens<Row>>.Enqueue(
        {q, static_cast<int>(depth)}, stream,
        {static_cast<int>(CeilDiv(q.rows, tokens)), dim3(threads, tokens)});
  }
  const int tiles = CeilDiv(vectors, depth * kTileThreads);
  const QuantizeParams params{q, static_cast<int>(depth), std::min(tiles, kMaxPartialMaxima),
                              maxima};
  if (q.scaling == Scaling::kPerTensor) {
    kKernel<FindMaxima<Row>>.Enqueue(params, stream, {params.partials, kTileThreads});
  }
  kKernel<QuantizeTensor<Row>>.Enqueue(params, stream, {tiles, kTileThreads});
}

}  // namespace

void LaunchQuantize(const Quantization& quantization, float* maxima, Stream stream) {
  RequireAligned(quantization.input, quantization.codes);
  WithFormat(quantization.dtype, [&]<class Format>(Format) {
    const bool ragged = quantization.width % kValuesPerVector<Format> != 0;
    (ragged ? LaunchForRows<Row<Format, true>> : LaunchForRows<Row<Format, false>>)(quantization,
                                                                                    maxima, stream);
  });
}

}  // namespace jaxreduce::gpu
