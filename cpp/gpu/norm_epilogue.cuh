// What a block does with its rows once it has their sums.
#pragma once

#include "core/norm.h"
#include "gpu/fp8.cuh"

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
  // Starts to load the residual, which then arrives while the ranks exchange their inputs.
  __device__ explicit NormEpilogue(const NormCall& call)
      : call_(call),
        first_row_(int64_t{blockIdx.x} * call.rows),
        rows_(min(call.norm.rows - first_row_, int64_t{call.rows})),
        row_vectors_(call.norm.stride / kValues),
        row_chunks_((row_vectors_ + kWarp - 1) / kWarp) {
    ForEachChunk([&](int k, const Slot& at) {
      values_[k] = at.inside ? LoadOperand(call_.buffers.residual, first() + at.vector) : Vector{};
    });
  }

  // The block's part of the array, in vectors.
  __device__ int64_t first() const { return first_row_ * row_vectors_; }
  __device__ int size() const { return rows_ * row_vectors_; }

  // sum(i) is vector i of that part.
  template <class Sum>
  __device__ void Run(Sum sum) {
    __shared__ float squares[kMaxChunks], maxima[kMaxChunks];
    ForEachChunk([&](int k, const Slot& at) {
      if (at.inside) {
        const Vector both[] = {sum(at.vector), values_[k]};
        values_[k] = SumInOrder<Format>(both, 2, {});
        static_cast<Vector*>(call_.total)[first() + at.vector] = values_[k];
      }
      Publish(squares, at, SumOfSquares(values_[k]), Plus{});
    });
    __syncthreads();
    ForEachChunk([&](int k, const Slot& at) {
      const float row_squares = AcrossRow(squares, at, Plus{});
      if (at.inside) values_[k] = Normalize(values_[k], at.column, row_squares);
      if (call_.norm.fp8) {
        Publish(maxima, at, Amax<Format>(values_[k]), Larger{});
      } else if (at.inside) {
        static_cast<Vector*>(call_.buffers.normed)[first() + at.vector] = values_[k];
      }
    });
    if (!call_.norm.fp8) return;
    __syncthreads();
    ForEachChunk([&](int k, const Slot& at) {
      const float scale =
          DynamicScale(Fp8::kE4M3Fn, Scaling::kPerToken, AcrossRow(maxima, at, Larger{}), INFINITY);
      if (at.column == 0) call_.buffers.scales[first_row_ + at.row] = scale;
      if (!at.inside) return;
      static_cast<Codes<Format>*>(call_.buffers.normed)[first() + at.vector] =
          ToCodes<Format>(Fp8::kE4M3Fn, values_[k], [=](float value) { return value / scale; });
    });
  }

 private:
  static constexpr int kValues = kValuesPerVector<Format>;
  static constexpr int kMaxChunks = kMaxNormRowBytes / kVectorBytes / kWarp;

  struct Slot {
    int chunk, row, column, vector;
    bool inside;
  };

  struct Plus {
    __device__ float operator()(float a, float b) const { return a + b; }
  };

  template <class Visit>
  __device__ void ForEachChunk(Visit visit) const {
    JR_UNROLL for (int k = 0; k < kDepth; ++k) {
      const int chunk = (k * blockDim.x + threadIdx.x) / kWarp;
      if (chunk >= rows_ * row_chunks_) break;
      const int row = chunk / row_chunks_;
      const int column = chunk % row_chunks_ * kWarp + threadIdx.x % kWarp;
      visit(k, Slot{chunk, row, column, row * row_vectors_ + column, column < row_vectors_});
    }
  }

  template <int kCount, class Combine>
  __device__ static float InTree(float (&values)[kCount], Combine combine) {
    JR_UNROLL for (int distance = 1; distance < kCount; distance *= 2) {
      JR_UNROLL for (int i = 0; i < kCount; i += 2 * distance) {
        values[i] = combine(values[i], values[i + distance]);
      }
    }
    return values[0];
  }

  template <class Combine>
  __device__ static void Publish(float* of_chunks, const Slot& at, float value, Combine combine) {
    value = AcrossWarp(value, combine);
    if (threadIdx.x % kWarp == 0) of_chunks[at.chunk] = value;
  }

  template <class Combine>
  __device__ float AcrossRow(const float* of_chunks, const Slot& at, Combine combine) const {
    constexpr int kPerLane = kMaxChunks / kWarp;
    float values[kPerLane];
    JR_UNROLL for (int i = 0; i < kPerLane; ++i) {
      const int chunk = threadIdx.x % kWarp * kPerLane + i;
      values[i] = chunk < row_chunks_ ? of_chunks[at.row * row_chunks_ + chunk] : 0;
    }
    return AcrossWarp(InTree(values, combine), combine);
  }

  __device__ static float SumOfSquares(Vector vector) {
    float values[kValues];
    Widen<Format>(vector, values);
    // A plain product would be fused with the sum, and round otherwise than on the CPU.
    JR_UNROLL for (float& value : values) value = __fmul_rn(value, value);
    return InTree(values, Plus{});
  }

  __device__ Vector Normalize(Vector total, int column, float squares) const {
    const auto* weight = static_cast<const Vector*>(call_.buffers.weight);
    float values[kValues], weights[kValues];
    if (call_.norm.float32_weight) {
      JR_UNROLL for (int i = 0; i < kValues; i += 4) {
        Widen<Float32>(__ldg(weight + (column * kValues + i) / 4), weights + i);
      }
    } else {
      Widen<Format>(__ldg(weight + column), weights);
    }
    Widen<Format>(total, values);
    const float inverse_rms = call_.norm.InverseRms(squares);
    JR_UNROLL for (int i = 0; i < kValues; ++i) values[i] = values[i] * inverse_rms * weights[i];
    return Round<Format>(values);
  }

  const NormCall& call_;
  const int64_t first_row_;
  const int rows_, row_vectors_, row_chunks_;
  Vector values_[kDepth];  // the residual, then the total, then the normed values
};

}  // namespace jaxreduce::gpu
