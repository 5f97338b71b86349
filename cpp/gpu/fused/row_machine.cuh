// Runs a RowProgram.
#pragma once

#include "core/fp8.h"
#include "gpu/fused/row_program.h"
#include "gpu/protocol/vector.cuh"

namespace jaxreduce::gpu {

// With `kIsUsual`, the type is float32 or bfloat16.
template <bool kIsUsual = false, class Visit>
__device__ auto WithRowFormat(RowType type, Visit visit) {
  return InFormat<!kIsUsual>(static_cast<Dtype>(type), visit);
}

// A team of whole warps has a row, or a piece of one. A thread has two runs of 8 values in it, and
// lane i of each warp has scalar i. The order of a reduction depends only on the size of a team.
class RowMachine {
 public:
  using Op = RowOperation;

  __device__ RowMachine(const RowProgram& program, int team, int warps, int first_column)
      : program_(program),
        team_(team),
        warps_(warps),
        scalar_(program.scalars[threadIdx.x % kWarp]) {
    JR_UNROLL for (int run = 0; run < kRuns; ++run) {
      const int column = first_column + (threadIdx.x + (run - team) * warps * kWarp) * kRun;
      exists_[run] = column < program.width;
      columns_[run] = exists_[run] ? column : 0;  // so that it loads without a condition
    }
  }

  // Starts to bring an instruction's operand into the caches. No kernel of the call writes that.
  __device__ __forceinline__ void PrefetchOperand(RowOperation operation, const RowInstruction& now,
                                                  const RowArray& array, int row) const {
    if (operation < Op::convert && now.array >= 0) {
      JR_UNROLL for (int column : columns_) Prefetch(Address(array, row, column));
    } else if (operation == Op::look_up && blockIdx.x == 0 && threadIdx.x < kWarp) {
      const uint32_t bytes = (sizeof(float) << 16) / kWarp;
      PrefetchIntoL2(array.data + threadIdx.x * bytes, bytes);
    }
  }

  // Call it before a program's first instruction, so that no registers hold the last one's values.
  __device__ void Clear() {
    Each(values_, [&](float, int i) { return kept_[i] = 0; });
  }

  // The team calls these two together. `sum` is that row of the sum.
  __device__ void Run(int begin, int end, int row, Vector* sum) {
    _Pragma("unroll 1") for (int at = begin; at < end; ++at) {
      const RowInstruction& now = program_.code[at];
      Execute<false>(now.operation, now.target != kTheRow, now, program_.arrays[max(now.array, 0)],
                     row, sum);
    }
  }

  // The first two arguments repeat what the instruction says, for a caller that knows them.
  template <bool kIsUsual>
  __device__ __forceinline__ void Execute(RowOperation operation, bool is_scalar,
                                          const RowInstruction& now, const RowArray& array, int row,
                                          Vector* sum) {
    if (is_scalar) {
      const float result = Scalar<kIsUsual>(operation, now, array, row);
      if (threadIdx.x % kWarp == static_cast<unsigned>(now.target)) scalar_ = result;
      return;
    }
    if (operation < Op::convert) {
      Combine<kIsUsual>(operation, now, array, row);
    } else {
      Move<kIsUsual>(operation, now, array, row, sum);
    }
    if (operation != Op::store && operation != Op::keep) {
      RoundTo<kIsUsual>(now.rounding, values_);
    }
  }

 private:
  static constexpr int kRun = 8, kRuns = kRowValues / kRun;
  using Values = float[kRowValues];

  // As in XLA, NaN wins.
  __device__ static float Larger(float a, float b) { return a > b || a != a ? a : b; }

  template <class Function>
  __device__ static void Each(Values& values, Function function) {
    JR_UNROLL for (int i = 0; i < kRowValues; ++i) values[i] = function(values[i], i);
  }

  __device__ float ScalarAt(int lane) const { return __shfl_sync(~0u, scalar_, lane); }

  template <bool kIsUsual>
  __device__ __forceinline__ void Combine(RowOperation operation, const RowInstruction& now,
                                          const RowArray& array, int row) {
    float scalar = ScalarAt(now.right);
    const bool adds = operation <= Op::subtract, multiplies = operation <= Op::divide;
    if (adds) scalar = now.operation == Op::subtract ? -scalar : scalar;
    if (!adds && now.operation == Op::divide) scalar = RoughQuotient(1, scalar);
    const float sign = operation == Op::maximum ? 1 : -1;
    auto apply = [&](auto operand) {
      if (adds) {
        Each(values_, [&](float value, int i) { return value + operand(i); });
      } else if (multiplies) {
        Each(values_, [&](float value, int i) { return value * operand(i); });
      } else {
        Each(values_,
             [&](float value, int i) { return sign * Larger(sign * value, sign * operand(i)); });
      }
    };
    if (now.array == kNoArray) return apply([&](int) { return scalar; });
    if (now.array == kTheKept) return apply([&](int i) { return kept_[i] * scalar; });
    Values operands;
    Load<kIsUsual>(array.type, Address(array, row, 0), operands,
                   [](const Vector* at) { return *at; });
    if (now.offset != 0 || now.array_rounding != RowType::kFloat32) [[unlikely]] {
      Each(operands, [&](float value, int) { return value + now.offset; });
      RoundTo<kIsUsual>(now.array_rounding, operands);
    }
    apply([&](int i) { return operands[i] * scalar; });
  }

  template <bool kIsUsual>
  __device__ __forceinline__ void Move(RowOperation operation, const RowInstruction& now,
                                       const RowArray& array, int row, Vector* sum) {
    if (operation == Op::store) {
      if (now.array == kTheSum) return Store<kIsUsual>(program_.sum_type, sum, values_);
      Store<kIsUsual>(array.type, Address(array, row, 0), values_);
    } else if (operation == Op::load) {
      if (now.array != kTheSum) return LoadParts<kIsUsual>(array, row, values_);
      Load<kIsUsual>(program_.sum_type, sum, values_, [](const Vector* at) { return *at; });
    } else if (operation == Op::look_up) {
      const bool is_half = !kIsUsual && now.array_rounding == RowType::kFloat16;
      Each(values_, [&](float value, int) {
        const uint32_t bits = is_half ? Float16::Round(value) : BitCast<uint32_t>(value) >> 16;
        return reinterpret_cast<const float*>(array.data)[bits];
      });
    } else if (operation == Op::keep) {
      Each(kept_, [&](float, int i) { return values_[i]; });
    } else if (operation == Op::recall) {
      Each(values_, [&](float, int i) { return kept_[i]; });
    }
  }

  template <bool kIsUsual>
  __device__ __forceinline__ float Scalar(RowOperation operation, const RowInstruction& now,
                                          const RowArray& array, int row) {
    float result = 0;
    if (operation >= Op::row_sum) {
      result = Reduce<kIsUsual>(operation, now.array_rounding);
    } else if (operation == Op::load || operation == Op::store) {
      const bool loads = operation == Op::load;
      const float a = ScalarAt(now.left);
      WithRowFormat(array.type, [&]<class Format>(Format) {
        auto* one = reinterpret_cast<typename Format::Bits*>(Address(array, row, 0));
        result = loads ? Format::Widen(*one) : a;
        if (!loads && exists_[0] && columns_[0] == 0) *one = Format::Round(a);
      });
    } else {  // unless the operation is known, computing them all is faster than a jump
      const float a = ScalarAt(now.left), b = ScalarAt(now.right);
      auto offer = [&](RowOperation which, float x) { result = operation == which ? x : result; };
      offer(Op::convert, a), offer(Op::add, a + b), offer(Op::subtract, a - b),
          offer(Op::multiply, a * b);
      offer(Op::maximum, Larger(a, b)), offer(Op::minimum, -Larger(-a, -b));
      offer(Op::less, a < b), offer(Op::less_equal, a <= b), offer(Op::equal, a == b),
          offer(Op::not_equal, a != b);
      offer(Op::where, b != 0 ? a : -0.0f), offer(Op::unless, b != 0 ? -0.0f : a);
      offer(Op::divide, RoughQuotient(a, b)), offer(Op::sqrt, RoughRoot(a)),
          offer(Op::rsqrt, rsqrtf(a));
    }
    return WithRowFormat<kIsUsual>(
        now.rounding, [&]<class Format>(Format) { return Format::Widen(Format::Round(result)); });
  }

  template <bool kIsUsual>
  __device__ __forceinline__ float Reduce(RowOperation operation, RowType rounding) {
    Values terms;
    if (operation == Op::largest_magnitude) {  // magnitudes are ordered as their bits are, NaN last
      auto bits = [](float x) { return BitCast<uint32_t>(x); };
      Each(terms, [&](float, int i) { return fabsf(values_[i]); });
      return JoinTeam(
          terms, [&](float a, float b) { return BitCast<float>(max(bits(a), bits(b))); },
          [&](float x) { return BitCast<float>(WarpMax(bits(x))); });
    }
    const bool squares = operation == Op::sum_of_squares;
    Each(terms, [&](float, int i) { return squares ? values_[i] * values_[i] : values_[i]; });
    if (squares) RoundTo<kIsUsual>(rounding, terms);
    return JoinTeam(terms, [](float a, float b) { return a + b; }, SumOfWarp);
  }

  // Reductions take turns in two buffers, so one barrier is enough for each.
  template <class Join, class JoinWarp>
  __device__ float JoinTeam(Values& terms, Join join, JoinWarp join_warp) {
    JR_UNROLL for (int distance = 1; distance < kRun; distance *= 2) {
      JR_UNROLL for (int i = 0; i < kRowValues; i += 2 * distance) {
        terms[i] = join(terms[i], terms[i + distance]);
      }
    }
    const float own = join_warp(join(exists_[0] ? terms[0] : 0, exists_[1] ? terms[kRun] : 0));
    float* const of_warps = ReductionBuffer(reductions_++ % 2);
    const int lane = threadIdx.x % kWarp;
    if (lane == 0) of_warps[threadIdx.x / kWarp] = own;
    SyncWarps(kMaxThreadGroups + team_, warps_);
    return join_warp(lane < warps_ ? of_warps[team_ * warps_ + lane] : 0);
  }

  __device__ static float* ReductionBuffer(int which) {
    __shared__ float buffers[2][kMaxThreads / kWarp];
    return buffers[which];
  }

  template <bool kIsUsual>
  __device__ static void RoundTo(RowType type, Values& values) {
    if (type == RowType::kFloat32) return;
    auto round = [&]<class Format>(Format) {
      JR_UNROLL for (int i = 0; i < kRowValues; i += kRun) {
        Widen<Format>(Round<Format>(values + i), values + i);
      }
    };
    kIsUsual || type == RowType::kBFloat16 ? round(BFloat16{}) : round(Float16{});
  }

  __device__ static std::byte* Address(const RowArray& array, int row, int column) {
    const int bytes = array.type == RowType::kFloat32 ? 4 : array.type == RowType::kE4M3Fn ? 1 : 2;
    return array.data + (row * array.row_stride + column) * bytes;
  }

  template <bool kIsUsual, class Read>
  __device__ void Load(RowType type, const void* row, Values& values, Read read) const {
    WithRowFormat<kIsUsual>(type, [&]<class Format>(Format) {
      constexpr int kValues = kValuesPerVector<Format>;
      JR_UNROLL for (int i = 0; i < kRowValues; i += kValues) {
        const unsigned column = columns_[i / kRun] + i % kRun;
        Widen<Format>(read(static_cast<const Vector*>(row) + column / kValues), values + i);
      }
    });
  }

  // The previous kernel may have written them after this one began.
  template <bool kIsUsual>
  __device__ void LoadParts(const RowArray& array, int row, Values& values) const {
    auto read = [](const Vector* at) { return LoadBypassingL1(at); };
    const std::byte* first = Address(array, row, 0);
    if (array.parts == 1) return Load<kIsUsual>(array.type, first, values, read);
    Each(values, [](float, int) { return kEmptySum; });
    _Pragma("unroll 2") for (int part = 0; part < array.parts; ++part) {
      Values more;
      Load<kIsUsual>(RowType::kFloat32, first + part * array.part_stride * sizeof(float), more,
                     read);
      Each(values, [&](float value, int i) { return value + more[i]; });
    }
  }

  template <bool kIsUsual>
  __device__ void Store(RowType type, void* row, const Values& values) const {
    if (!kIsUsual && type == RowType::kE4M3Fn) {
      JR_UNROLL for (int run = 0; run < kRuns; ++run) {
        const uint2 codes = {ToE4M3(values + run * kRun), ToE4M3(values + run * kRun + 4)};
        if (exists_[run]) static_cast<uint2*>(row)[columns_[run] / kRun] = codes;
      }
      return;
    }
    WithRowFormat<kIsUsual>(type, [&]<class Format>(Format) {
      constexpr int kValues = kValuesPerVector<Format>;
      JR_UNROLL for (int i = 0; i < kRowValues; i += kValues) {
        const unsigned column = columns_[i / kRun] + i % kRun;
        if (exists_[i / kRun])
          static_cast<Vector*>(row)[column / kValues] = Round<Format>(values + i);
      }
    });
  }

  // Four values. XLA's cast does not clip: what rounds to more than 448 is NaN.
  __device__ static uint32_t ToE4M3(const float* values) {
    auto at = [&](int i) { return fabsf(values[i]) <= 464 ? values[i] : NAN; };
    return RoundPairToE4M3(at(0), at(1)) | RoundPairToE4M3(at(2), at(3)) << 16;
  }

  const RowProgram& program_;
  const int team_, warps_;
  float scalar_;
  Values values_, kept_;
  int columns_[kRuns];
  bool exists_[kRuns];
  int reductions_ = 0;
};

}  // namespace jaxreduce::gpu
