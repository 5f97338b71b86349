// Runs a RowProgram.
#pragma once

#include "core/fp8.h"
#include "gpu/fused/row_program.h"
#include "gpu/protocol/vector.cuh"

namespace jaxreduce::gpu {

template <class Visit>
__device__ auto WithRowFormat(RowType type, Visit visit) {
  if (type == RowType::kBFloat16) return visit(BFloat16{});
  return type == RowType::kFloat16 ? visit(Float16{}) : visit(Float32{});
}

// A team of whole warps has a row, or a piece of one. A thread has two runs of 8 values in it.
// The order of a reduction depends only on the size of a team, and that only on the width.
class RowMachine {
 public:
  __device__ RowMachine(const RowProgram& program, int team_size, int first_column)
      : program_(program), team_size_(team_size) {
    JR_UNROLL for (int run = 0; run < kRuns; ++run) {
      columns_[run] = first_column + (run * team_size + threadIdx.x % team_size) * kRun;
    }
  }

  // Starts to bring a row's operands into the L1 cache.
  __device__ void PrefetchOperands(int row) const {
    for (int i = 0; i < program_.array_count; ++i) {
      const RowArray& array = program_.arrays[i];
      for (int part = 0; part < array.parts && !array.is_result; ++part) {
        ForEachRun([&](int run) { Prefetch(Address(array, row, run, part)); });
      }
    }
  }

  // All of the block's threads call this together. Those without a row give -1.
  // `sum` is the block's part of the sum, whose rows count as those of the other arrays do.
  __device__ void Run(int begin, int end, int row, const RowArray& sum) {
    float slots[kRowSlots][kRowValues], value[kRowValues], operand[kRowValues];
    JR_UNROLL for (int i = 0; i < kRowValues; ++i) value[i] = operand[i] = 0;
    _Pragma("unroll 1") for (int at = begin; at < end; ++at) {
      const RowInstruction now = program_.code[at];
      if (now.operation >= RowOperation::row_sum) Reduce(now.operation, row >= 0, value);
      if (row < 0) continue;
      const bool is_in_array = now.place >= RowPlace::kArray;
      const RowArray array = now.place == RowPlace::kArray ? program_.arrays[now.operand] : sum;
      if (now.operation == RowOperation::store) {
        is_in_array ? Store(array, row, value) : Copy(value, slots[now.operand]);
        continue;
      }
      if (is_in_array) {
        Load(array, row, operand);
      } else if (now.place == RowPlace::kSlot) {
        Copy(slots[now.operand], operand);
      } else if (now.place == RowPlace::kConstant) {
        JR_UNROLL for (float& each : operand) each = BitCast<float>(now.operand);
      }
      if (now.swaps) {
        JR_UNROLL for (int i = 0; i < kRowValues; ++i) {
          const float first = operand[i];
          operand[i] = value[i], value[i] = first;
        }
      }
      Apply(now.operation, value, operand);
      if (now.rounding != RowType::kFloat32) RoundTo(now.rounding, value);
    }
  }

 private:
  static constexpr int kRun = 8, kRuns = kRowValues / kRun;
  using Values = float[kRowValues];

  __device__ static void Copy(const Values& from, Values& to) {
    JR_UNROLL for (int i = 0; i < kRowValues; ++i) to[i] = from[i];
  }

  // As in XLA, NaN wins.
  __device__ static float Larger(float a, float b) { return a > b || a != a ? a : b; }

  __device__ static void Apply(RowOperation operation, Values& value, const Values& operand) {
    auto each = [&](auto f) {
      JR_UNROLL for (int i = 0; i < kRowValues; ++i) value[i] = f(value[i], operand[i]);
    };
    switch (operation) {
      using enum RowOperation;
      // clang-format off
      case load:        return each([](float, float b) { return b; });
      case add:         return each([](float a, float b) { return a + b; });
      case subtract:    return each([](float a, float b) { return a - b; });
      case multiply:    return each([](float a, float b) { return a * b; });
      case divide:      return each([](float a, float b) { return RoughQuotient(a, b); });
      case maximum:     return each([](float a, float b) { return Larger(a, b); });
      case minimum:     return each([](float a, float b) { return -Larger(-a, -b); });
      case less:        return each([](float a, float b) { return a < b; });
      case less_equal:  return each([](float a, float b) { return a <= b; });
      case equal:       return each([](float a, float b) { return a == b; });
      case not_equal:   return each([](float a, float b) { return a != b; });
      case where:       return each([](float a, float b) { return b != 0 ? a : -0.0f; });
      case unless:      return each([](float a, float b) { return b != 0 ? -0.0f : a; });
      case negate:      return each([](float a, float) { return -a; });
      case abs:         return each([](float a, float) { return fabsf(a); });
      case exponential: return each([](float a, float) { return expf(a); });
      case sqrt:        return each([](float a, float) { return RoughRoot(a); });
      case rsqrt:       return each([](float a, float) { return rsqrtf(a); });
      case tanh:        return each([](float a, float) { return tanhf(a); });
      case erf:         return each([](float a, float) { return erff(a); });
      case store: case convert: case row_sum: case row_max: return;
        // clang-format on
    }
  }

  __device__ static void RoundTo(RowType type, Values& value) {
    auto round = [&]<class Format>(Format) {
      JR_UNROLL for (int i = 0; i < kRowValues; i += kRun) {
        Widen<Format>(Round<Format>(value + i), value + i);
      }
    };
    type == RowType::kBFloat16 ? round(BFloat16{}) : round(Float16{});
  }

  // Reductions take turns in two buffers, so one barrier is enough for each.
  __device__ void Reduce(RowOperation operation, bool has_row, Values& value) {
    __shared__ float of_warps[2][kMaxThreads / kWarp];
    const bool adds = operation == RowOperation::row_sum;
    const float nothing = adds ? 0 : -INFINITY;
    auto join = [&](float a, float b) { return adds ? a + b : Larger(a, b); };
    auto join_lanes = [&](float x) {
      JR_UNROLL for (int distance = 1; distance < kWarp; distance *= 2) {
        x = join(x, __shfl_xor_sync(~0u, x, distance));
      }
      return x;
    };
    float* const buffer = of_warps[reductions_++ % 2];
    const int lane = threadIdx.x % kWarp;
    if (has_row) {
      JR_UNROLL for (int distance = 1; distance < kRun; distance *= 2) {
        JR_UNROLL for (int i = 0; i < kRowValues; i += 2 * distance) {
          value[i] = join(value[i], value[i + distance]);
        }
      }
      float own = nothing;
      ForEachRun([&](int run) { own = join(own, value[run * kRun]); });
      own = join_lanes(own);
      if (lane == 0) buffer[threadIdx.x / kWarp] = own;
    }
    __syncthreads();
    if (!has_row) return;
    const int warps = team_size_ / kWarp, first = threadIdx.x / team_size_ * warps;
    const float all = join_lanes(lane < warps ? buffer[first + lane] : nothing);
    JR_UNROLL for (float& each : value) each = all;
  }

  template <class Visit>
  __device__ void ForEachRun(Visit visit) const {
    JR_UNROLL for (int run = 0; run < kRuns; ++run) {
      if (columns_[run] < program_.width) visit(run);
    }
  }

  __device__ std::byte* Address(const RowArray& array, int row, int run, int part = 0) const {
    const int bytes = array.type == RowType::kFloat32 ? 4 : array.type == RowType::kE4M3Fn ? 1 : 2;
    const int at = part * array.part_stride + row * array.row_stride;
    return array.data + int64_t{at + (array.has_columns ? columns_[run] : 0)} * bytes;
  }

  __device__ void Load(const RowArray& array, int row, Values& value) const {
    WithRowFormat(array.type, [&]<class Format>(Format) {
      constexpr int kValues = kValuesPerVector<Format>;
      if (!array.has_columns) {
        const auto* one = reinterpret_cast<const typename Format::Bits*>(Address(array, row, 0));
        JR_UNROLL for (float& each : value) each = Format::Widen(*one);
        return;
      }
      auto read = [&](int part, Values& to) {
        ForEachRun([&](int run) {
          const auto* vectors = reinterpret_cast<const Vector*>(Address(array, row, run, part));
          JR_UNROLL for (int i = 0; i < kRun; i += kValues) {
            Widen<Format>(vectors[i / kValues], to + run * kRun + i);
          }
        });
      };
      read(0, value);
      if constexpr (std::is_same_v<Format, Float32>) {
        _Pragma("unroll 1") for (int part = 1; part < array.parts; ++part) {
          Values more = {};
          read(part, more);
          JR_UNROLL for (int i = 0; i < kRowValues; ++i) value[i] += more[i];
        }
      }
    });
  }

  __device__ void Store(const RowArray& array, int row, const Values& value) const {
    if (array.type == RowType::kE4M3Fn) {
      return ForEachRun([&](int run) {
        *reinterpret_cast<uint2*>(Address(array, row, run)) = {ToE4M3(value + run * kRun),
                                                               ToE4M3(value + run * kRun + 4)};
      });
    }
    WithRowFormat(array.type, [&]<class Format>(Format) {
      constexpr int kValues = kValuesPerVector<Format>;
      if (!array.has_columns) {
        auto* one = reinterpret_cast<typename Format::Bits*>(Address(array, row, 0));
        if (columns_[0] == 0) *one = Format::Round(value[0]);
        return;
      }
      ForEachRun([&](int run) {
        auto* vectors = reinterpret_cast<Vector*>(Address(array, row, run));
        JR_UNROLL for (int i = 0; i < kRun; i += kValues) {
          vectors[i / kValues] = Round<Format>(value + run * kRun + i);
        }
      });
    });
  }

  // Four values. XLA's cast does not clip: what rounds to more than 448 is NaN.
  __device__ static uint32_t ToE4M3(const float* values) {
    auto at = [&](int i) { return fabsf(values[i]) <= 464 ? values[i] : NAN; };
    return RoundPairToE4M3(at(0), at(1)) | RoundPairToE4M3(at(2), at(3)) << 16;
  }

  const RowProgram& program_;
  const int team_size_;
  int columns_[kRuns];
  int reductions_ = 0;
};

}  // namespace jaxreduce::gpu
