// What a block does with its rows once it has their sums.
#pragma once

#include "core/norm.h"
#include "gpu/quantize/fp8.cuh"
#include "platform/intrinsics.cuh"

namespace jaxreduce::gpu {

struct NormParams {
  Norm norm;
  NormBuffers buffers;
  const void* input;
  void* total;
  int rows;  // in a block
  bool two_shot;
  DeviceComm comm;
};

// The rows are cut into segments of one vector per lane, and each warp takes at most kDepth
// segments.
template <class Format, int kDepth>
class NormEpilogue {
 public:
  // Starts to load the residual and the weight, which then arrive while the ranks exchange their
  // inputs.
  __device__ explicit NormEpilogue(const NormParams& params)
      : params_(params),
        first_row_(int64_t{blockIdx.x} * params.rows),
        rows_(min(params.norm.rows - first_row_, int64_t{params.rows})),
        row_vectors_(params.norm.stride / kValues),
        row_segments_((row_vectors_ + kWarp - 1) / kWarp),
        per_row_segments_(kOne / row_segments_ + 1) {
    ForEachSegment([&](int k, const Slot& at) {
      values_[k] =
          at.inside ? LoadOperand(params_.buffers.residual, first() + at.vector) : Vector{};
      if (at.inside) Prefetch(Weights(at.column));
    });
  }

  // The block's part of the array, in vectors.
  __device__ int64_t first() const { return first_row_ * row_vectors_; }
  __device__ int size() const { return rows_ * row_vectors_; }

  // sum(i) is vector i of that part.
  template <class Sum>
  __device__ void Run(Sum sum) {
    __shared__ float squares[kMaxSegments], inverse_rms[kMaxSegments];  // of segments, and of rows
    __shared__ uint32_t amax[kMaxSegments];
    const bool first_lane = threadIdx.x % kWarp == 0;
    ForEachSegment([&](int k, const Slot& at) {
      if (at.inside) {
        const Vector both[] = {sum(at.vector), values_[k]};
        values_[k] = SumInOrder<Format>(both, 2, {});
        static_cast<Vector*>(params_.total)[first() + at.vector] = values_[k];
      }
      const float of_segment = SumOfWarp(SumOfSquares(values_[k]));
      if (first_lane) squares[at.segment] = of_segment;
    });
    __syncthreads();
    for (int row = threadIdx.x / kWarp; row < rows_; row += blockDim.x / kWarp) {
      const float of_row = SumOfRow(squares + row * row_segments_);
      if (first_lane) {
        inverse_rms[row] = params_.norm.InverseRms(of_row);
        amax[row] = 0;
      }
    }
    __syncthreads();
    ForEachSegment([&](int k, const Slot& at) {
      if (at.inside) values_[k] = Normalize(values_[k], at.column, inverse_rms[at.row]);
      if (params_.norm.fp8) {
        const float of_segment = LargestInWarp(Amax<Format>(values_[k]));
        if (first_lane) atomicMax(&amax[at.row], BitCast<uint32_t>(of_segment));
      } else if (at.inside) {
        static_cast<Vector*>(params_.buffers.normed)[first() + at.vector] = values_[k];
      }
    });
    if (!params_.norm.fp8) return;
    __syncthreads();
    ForEachSegment([&](int k, const Slot& at) {
      const float scale =
          DynamicScale(Fp8::kE4M3Fn, Scaling::kPerToken, BitCast<float>(amax[at.row]), INFINITY);
      if (at.column == 0) params_.buffers.scales[first_row_ + at.row] = scale;
      if (!at.inside) return;
      static_cast<Codes<Format>*>(params_.buffers.normed)[first() + at.vector] =
          ToCodes<Format>(Fp8::kE4M3Fn, values_[k], DivideBy(scale));
    });
  }

 private:
  static constexpr int kValues = kValuesPerVector<Format>;
  static constexpr int kMaxSegments = kMaxNormRowBytes / kVectorBytes / kWarp;
  // One in fixed point, with enough bits to divide segments exactly.
  static constexpr uint32_t kOne = 1 << 16;
  static_assert(kMaxSegments * kMaxSegments < kOne);

  struct Slot {
    int segment, row, column, vector;
    bool inside;
  };

  template <class Visit>
  __device__ void ForEachSegment(Visit visit) const {
    JR_UNROLL for (int k = 0; k < kDepth; ++k) {
      const int segment = (k * blockDim.x + threadIdx.x) / kWarp;
      if (segment >= rows_ * row_segments_) break;
      const int row = segment * per_row_segments_ / kOne;
      const int column = (segment - row * row_segments_) * kWarp + threadIdx.x % kWarp;
      visit(k, Slot{segment, row, column, row * row_vectors_ + column, column < row_vectors_});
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

  __device__ float SumOfRow(const float* of_segments) const {
    constexpr int kPerLane = kMaxSegments / kWarp;
    float values[kPerLane];
    JR_UNROLL for (int i = 0; i < kPerLane; ++i) {
      const int segment = threadIdx.x % kWarp * kPerLane + i;
      values[i] = segment < row_segments_ ? of_segments[segment] : 0;
    }
    return SumOfWarp(SumOf(values));
  }

  __device__ static float SumOfSquares(Vector vector) {
    float values[kValues];
    Widen<Format>(vector, values);
    // A plain product would be fused with the sum, and round differently from the CPU.
    JR_UNROLL for (float& value : values) value = __fmul_rn(value, value);
    return SumOf(values);
  }

  __device__ const Vector* Weights(int column) const {
    return static_cast<const Vector*>(params_.buffers.weight) +
           column * (params_.norm.float32_weight ? kValues / 4 : 1);
  }

  __device__ Vector Normalize(Vector total, int column, float inverse_rms) const {
    float values[kValues], weights[kValues];
    if (params_.norm.float32_weight) {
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

  const NormParams& params_;
  const int64_t first_row_;
  const int rows_, row_vectors_, row_segments_;
  const uint32_t per_row_segments_;
  Vector values_[kDepth];  // the residual, then the total, then the normed values
};

}  // namespace jaxreduce::gpu
