// What a reduction computes from the ranks' values.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/dtype.h"
#include "core/lanes.h"
#include "platform/error.h"
#include "platform/portable.h"

namespace jaxreduce {

enum class ReduceOp { kSum, kMean, kMax, kMin };

JR_INLINE bool IsExtremum(ReduceOp op) { return op == ReduceOp::kMax || op == ReduceOp::kMin; }

// Where a sum starts. Adding x to it gives exactly x, also for zeros of either sign.
inline constexpr float kEmptySum = -0.0f;

// Turns float32 sums into results. A mean has the bits of a true division: for up to 8 ranks, the
// product with a float64 reciprocal rounds to the same float32 as the quotient.
class Divisor {
 public:
  Divisor() = default;
  Divisor(ReduceOp op, int ranks)
      : n_(op == ReduceOp::kMean ? ranks : 1), exact_(1.0f / n_), wide_(1.0 / n_) {}

  JR_INLINE void Apply(float* sums, int count) const {
    if (n_ == 1) [[likely]]
      return;
    if (n_ & (n_ - 1)) {
      JR_UNROLL for (int i = 0; i < count; ++i) sums[i] = static_cast<float>(sums[i] * wide_);
    } else {
      JR_UNROLL for (int i = 0; i < count; ++i) sums[i] *= exact_;
    }
  }

 private:
  int n_ = 1;
  float exact_ = 1;  // the reciprocal, which is exact for a power of two
  double wide_ = 1;
};

// The next three reduce 64-bit words. A total begins as Start(), takes each rank's word through
// Add(total, word), and becomes the result through Finish(total).
struct Float64Sum {
  JR_INLINE uint64_t Start() const { return BitCast<uint64_t>(double{kEmptySum}); }

  JR_INLINE uint64_t Add(uint64_t total, uint64_t word) const {
    return BitCast<uint64_t>(BitCast<double>(total) + BitCast<double>(word));
  }

  JR_INLINE uint64_t Finish(uint64_t total) const {
    return divisor == 1 ? total : BitCast<uint64_t>(BitCast<double>(total) / divisor);
  }

  int divisor;
};

// It wraps around.
struct IntegerSum {
  JR_INLINE uint64_t Start() const { return 0; }
  JR_INLINE uint64_t Add(uint64_t total, uint64_t word) const { return lanes.Add(total, word); }
  JR_INLINE uint64_t Finish(uint64_t total) const { return total; }

  const Lanes& lanes;
};

// It is NaN if any value is, and takes -0 for less than +0. The total is the largest key so far.
// The identity has the key 0, so NaNs of both signs have the largest ones.
struct Extremum {
  JR_INLINE uint64_t Start() const { return 0; }

  JR_INLINE uint64_t Add(uint64_t total, uint64_t word) const {
    return lanes.Max(total, lanes.Subtract(Fold(word) ^ flip, least));
  }

  JR_INLINE uint64_t Finish(uint64_t total) const { return Fold(lanes.Add(total, least) ^ flip); }

  // Makes negative floats ascend as integers do. It is its own inverse.
  JR_INLINE uint64_t Fold(uint64_t word) const {
    return is_float ? word ^ lanes.BelowSigns(word) : word;
  }

  const Lanes& lanes;
  bool is_float;
  uint64_t flip;   // reverses the order, for a minimum
  uint64_t least;  // the identity after those two steps
};

// One of those three, chosen at run time. So one kernel serves all that is not a sum in float32.
class WordOp {
 public:
  WordOp() = default;
  WordOp(ReduceOp op, Dtype dtype, int ranks)
      : lanes_(SizeOf(dtype)),
        op_(op),
        is_float_(TraitsOf(dtype).is_float()),
        divisor_(op == ReduceOp::kMean ? ranks : 1) {
    if (is_float_) {
      least_ = ~lanes_.Repeat(TraitsOf(dtype).infinity);
    } else if (TraitsOf(dtype).is_signed) {
      least_ = lanes_.signs();
    }
  }

  // Returns visit(that one). A loop within `visit` has no branch for the choice.
  template <class Visit>
  JR_TAKES_LAMBDA auto With(Visit visit) const {
    if (IsExtremum(op_)) {
      return visit(Extremum{lanes_, is_float_, op_ == ReduceOp::kMin ? ~uint64_t{0} : 0, least_});
    }
    return is_float_ ? visit(Float64Sum{divisor_}) : visit(IntegerSum{lanes_});
  }

 private:
  Lanes lanes_;
  uint64_t least_ = 0;
  ReduceOp op_ = ReduceOp::kSum;
  bool is_float_ = false;
  uint8_t divisor_ = 1;
};

// Takes the place of the number format in a kernel that runs a WordOp.
struct Words {
  using Bits = uint64_t;
};

// What a kernel needs for a reduction of either kind.
struct Reduction {
  Reduction() = default;
  Reduction(ReduceOp op, Dtype dtype, int ranks) : divisor(op, ranks), words(op, dtype, ranks) {}

  Divisor divisor;
  WordOp words;
};

}  // namespace jaxreduce
