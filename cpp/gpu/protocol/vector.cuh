// Moving and summing 16 bytes at a time.
#pragma once

#include <type_traits>

#include "core/collective.h"
#include "gpu/comm/workspace.h"
#include "platform/intrinsics.cuh"

namespace jaxreduce::gpu {

// Operands are used once, so the L2 cache should evict them first and keep the workspaces.
__device__ inline Vector LoadOperand(const void* base, int64_t i) {
  return LoadStreaming(static_cast<const Vector*>(base) + i);
}

__device__ inline void StoreOperand(void* base, int64_t i, Vector value) {
  StoreStreaming(static_cast<Vector*>(base) + i, value);
}

template <class Word = Vector>
__device__ Word LoadSlot(const void* slot, uint32_t i) {
  return LoadBypassingL1(static_cast<const Word*>(slot) + i);
}

template <class Word>
__device__ void StoreSlot(void* slot, uint32_t i, Word value) {
  StoreBypassingL1(static_cast<Word*>(slot) + i, value);
}

template <class Format>
inline constexpr int kValuesPerVector = sizeof(Vector) / sizeof(typename Format::Bits);

template <class Format>
__device__ void Widen(Vector vector, float* values) {
  const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
  JR_UNROLL for (int i = 0; i < 4; ++i) {
    if constexpr (kValuesPerVector<Format> == 4) {
      values[i] = Format::Widen(words[i]);
    } else {
      values[2 * i] = Format::Widen(words[i] & 0xffff);
      values[2 * i + 1] = Format::Widen(words[i] >> 16);
    }
  }
}

template <class Format>
__device__ Vector Round(const float* values) {
  uint32_t words[4];
  JR_UNROLL for (int i = 0; i < 4; ++i) {
    if constexpr (std::is_same_v<Format, BFloat16>) {
      words[i] = RoundBFloat16Pair(values[2 * i], values[2 * i + 1]);
    } else if constexpr (std::is_same_v<Format, Float16>) {
      words[i] = RoundFloat16Pair(values[2 * i], values[2 * i + 1]);
    } else {
      words[i] = Format::Round(values[i]);
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

// The running float32 sums of a vector's values.
template <class Format>
class VectorSum {
 public:
  __device__ explicit VectorSum(const Reduction& reduction) : divisor_(reduction.divisor) {
    Reset();
  }

  __device__ void Add(Vector vector) {
    float values[kValues];
    Widen<Format>(vector, values);
    JR_UNROLL for (int i = 0; i < kValues; ++i) sums_[i] += values[i];
  }

  // Returns the result, and resets the sums.
  __device__ Vector Take() {
    divisor_.Apply(sums_, kValues);
    const Vector result = Round<Format>(sums_);
    Reset();
    return result;
  }

 private:
  static constexpr int kValues = kValuesPerVector<Format>;

  __device__ void Reset() { JR_UNROLL for (float& sum : sums_) sum = kEmptySum; }

  const Divisor& divisor_;
  float sums_[kValues];
};

// The running totals of a vector's two words, under one of a WordOp's reductions.
struct WordTotals {
  template <class Op>
  __device__ void Start(const Op& op) {
    low = high = op.Start();
  }

  template <class Op>
  __device__ void Add(const Op& op, Vector vector) {
    const auto words = BitCast<WordTotals>(vector);
    *this = {op.Add(low, words.low), op.Add(high, words.high)};
  }

  template <class Op>
  __device__ Vector Take(const Op& op) {
    const WordTotals result{op.Finish(low), op.Finish(high)};
    Start(op);
    return BitCast<Vector>(result);
  }

  uint64_t low, high;
};

template <>
class VectorSum<Words> {
 public:
  __device__ explicit VectorSum(const Reduction& reduction) : op_(reduction.words) {
    op_.With([&](auto op) { totals_.Start(op); });
  }

  __device__ void Add(Vector vector) {
    op_.With([&](auto op) { totals_.Add(op, vector); });
  }

  __device__ Vector Take() {
    return op_.With([&](auto op) { return totals_.Take(op); });
  }

 private:
  const WordOp& op_;
  WordTotals totals_;
};

template <class Format, int kRanks>
__device__ Vector SumInOrder(const Vector (&vectors)[kRanks], int ranks,
                             const Reduction& reduction) {
  if constexpr (std::is_same_v<Format, Words>) {  // it chooses once for all ranks
    return reduction.words.With([&](auto op) {
      WordTotals totals;
      totals.Start(op);
      JR_UNROLL for (int p = 0; p < kRanks; ++p) {
        if (InGroup<kRanks>(p, ranks)) totals.Add(op, vectors[p]);
      }
      return totals.Take(op);
    });
  } else {
    VectorSum<Format> sum(reduction);
    JR_UNROLL for (int p = 0; p < kRanks; ++p) {
      if (InGroup<kRanks>(p, ranks)) sum.Add(vectors[p]);
    }
    return sum.Take();
  }
}

}  // namespace jaxreduce::gpu
