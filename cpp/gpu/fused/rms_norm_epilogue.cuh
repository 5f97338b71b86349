// What a block does with its rows once it has their sums.
#pragma once

#include "core/norm.h"
#include "gpu/quantize/fp8.cuh"
#include "platform/ptx.cuh"

namespace jaxreduce::gpu {

struct NormCall {
  Norm norm;
  NormBuffers buffers;
  const void* input;
  void* total;
  int rows;  // in a block
  bool two_shot;
  Endpoint endpoint;
};

// The rows are cut into chunks of one vector a lane, and each warp takes at most kDepth chunks.
template <class Format, int kDepth>
class NormEpilogue {
 public:
  // Starts to load the residual and the weight, which then arrive while the ranks exchange their
  // inputs.
  __device__ explicit NormEpilogue(const NormCall& call)
      : call_(call),
        first_row_(int64_t{blockIdx.x} * call.rows),
        rows_(min(call.norm.rows - first_row_, int64_t{call.rows})),
        row_vectors_(call.norm.stride / kValues),
        row_chunks_((row_vectors_ + kWarp - 1) / kWarp),
        per_row_chunks_(kOne / row_chunks_ + 1) {
    ForEachChunk([&](int k, const Slot& at) {
      values_[k] = at.inside ? LoadOperand(call_.buffers.residual, first() + at.vector) : Vector{};
      if (at.inside) Prefetch(Weights(at.column));
    });
  }

  // The block's part of the array, in vectors.
  __device__ int64_t first() const { return first_row_ * row_vectors_; }
  __device__ int size() const { return rows_ * row_vectors_; }

  // sum(i) is vector i of that part.
  template <class Sum>
  __device__ void Run(Sum sum) {
    __shared__ float squares[kMaxChunks], inverse_rms[kMaxChunks];  // of chunks, and of rows
    __shared__ uint32_t amax[kMaxChunks];
    const bool first_lane = threadIdx.x % kWarp == 0;
    ForEachChunk([&](int k, const Slot& at) {
      if (at.inside) {
        const Vector both[] = {sum(at.vector), values_[k]};
        values_[k] = SumInOrder<Format>(both, 2, {});
        static_cast<Vector*>(call_.total)[first() + at.vector] = values_[k];
      }
      const float of_chunk = SumOfWarp(SumOfSquares(values_[k]));
      if (first_lane) squares[at.chunk] = of_chunk;
    });
    __syncthreads();
    for (int row = threadIdx.x / kWarp; row < rows_; row += blockDim.x / kWarp) {
      const float of_row = SumOfRow(squares + row * row_chunks_);
      if (first_lane) {
        inverse_rms[row] = call_.norm.InverseRms(of_row);
        amax[row] = 0;
      }
    }
    __syncthreads();
    ForEachChunk([&](int k, const Slot& at) {
      if (at.inside) values_[k] = Normalize(values_[k], at.column, inverse_rms[at.row]);
      if (call_.norm.fp8) {
        const float of_chunk = LargestInWarp(Amax<Format>(values_[k]));
        if (first_lane) atomicMax(&amax[at.row], BitCast<uint32_t>(of_chunk));
      } else if (at.inside) {
        static_cast<Vector*>(call_.buffers.normed)[first() + at.vector] = values_[k];
      }
    });
    if (!call_.norm.fp8) return;
    __syncthreads();
    ForEachChunk([&](int k, const Slot& at) {
      const float scale =
          DynamicScale(Fp8::kE4M3Fn, Scaling::kPerToken, BitCast<float>(amax[at.row]), INFINITY);
      if (at.column == 0) call_.buffers.scales[first_row_ + at.row] = scale;
      if (!at.inside) return;
      static_cast<Codes<Format>*>(call_.buffers.normed)[first() + at.vector] =
          ToCodes<Format>(Fp8::kE4M3Fn, values_[k], DivideBy(scale));
    });
  }

 private:
  static constexpr int kValues = kValuesPerVector<Format>;
  static constexpr int kMaxChunks = kMaxNormRowBytes / kVectorBytes / kWarp;
  static constexpr uint32_t kOne = 1 << 16;  // in fixed point, fine enough to divide chunks exactly
  static_assert(kMaxChunks * kMaxChunks < kOne);

  struct Slot {
    int chunk, row, column, vector;
    bool inside;
  };

  template <class Visit>
  __device__ void ForEachChunk(Visit visit) const {
    JR_UNROLL for (int k = 0; k < kDepth; ++k) {
      const int chunk = (k * blockDim.x + threadIdx.x) / kWarp;
      if (chunk >= rows_ * row_chunks_) break;
      const int row = chunk * per_row_chunks_ / kOne;
      const int column = (chunk - row * row_chunks_) * kWarp + threadIdx.x % kWarp;
      visit(k, Slot{chunk, row, column, row * row_vectors_ + column, column < row_vectors_});
    }
  }

  // These sums are all parts of one binary tree, neighbours first.
  template <int kCount>
  __device__ static float SumOf(float (&values)[kCount]) {
    JR_UNROLL for (int distance = 1; distance < kCount; distance *= 2) {
      JR_UNROLL for (int i = 0; i < kCount; i += 2 * distance) values[i] += values[i + distance];
    }
    return values[0];
  }

  __device__ static float SumOfWarp(float value) {
    JR_UNROLL for (int distance = 1; distance < kWarp; distance *= 2) {
      value += __shfl_xor_sync(~0u, value, distance);
    }
    return value;
  }

  __device__ float SumOfRow(const float* of_chunks) const {
    constexpr int kPerLane = kMaxChunks / kWarp;
    float values[kPerLane];
    JR_UNROLL for (int i = 0; i < kPerLane; ++i) {
      const int chunk = threadIdx.x % kWarp * kPerLane + i;
      values[i] = chunk < row_chunks_ ? of_chunks[chunk] : 0;
    }
    return SumOfWarp(SumOf(values));
  }

  __device__ static float SumOfSquares(Vector vector) {
    float values[kValues];
    Widen<Format>(vector, values);
    // A plain product would be fused with the sum, and round otherwise than on the CPU.
    JR_UNROLL for (float& value : values) value = __fmul_rn(value, value);
    return SumOf(values);
  }

  __device__ const Vector* Weights(int column) const {
    return static_cast<const Vector*>(call_.buffers.weight) +
           column * (call_.norm.float32_weight ? kValues / 4 : 1);
  }

  __device__ Vector Normalize(Vector total, int column, float inverse_rms) const {
    float values[kValues], weights[kValues];
    if (call_.norm.float32_weight) {
      JR_UNROLL for (int i = 0; i < kValues; i += 4) {
        Widen<Float32>(__ldg(Weights(column) + i / 4), weights + i);
      }
    } else {
      Widen<Format>(__ldg(Weights(column)), weights);
    }
    Widen<Format>(total, values);
    JR_UNROLL for (int i = 0; i < kValues; ++i) values[i] = values[i] * inverse_rms * weights[i];
    return Round<Format>(values);
  }

  const NormCall& call_;
  const int64_t first_row_;
  const int rows_, row_vectors_, row_chunks_;
  const uint32_t per_row_chunks_;
  Vector values_[kDepth];  // the residual, then the total, then the normed values
};

}  // namespace jaxreduce::gpu
