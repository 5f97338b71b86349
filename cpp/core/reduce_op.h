// What a reduction computes from the ranks' values.
#pragma once

#include "platform/error.h"
#include "platform/portable.h"

namespace jaxreduce {

enum class ReduceOp { kSum, kMean };

// Where a sum starts. Adding x to it gives exactly x, also for zeros of either sign.
inline constexpr float kEmptySum = -0.0f;

// Turns float32 sums into results. A mean has the bits of a true division: for up to 8 ranks, the
// product with a float64 reciprocal rounds to the same float32 as the quotient.
class Divisor {
 public:
  Divisor() = default;
  Divisor(ReduceOp op, int ranks) : n_(Of(op, ranks)), exact_(1.0f / n_), wide_(1.0 / n_) {}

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
  static int Of(ReduceOp op, int ranks) {
    switch (op) {
      case ReduceOp::kSum:
        return 1;
      case ReduceOp::kMean:
        return ranks;
    }
    ThrowUnsupported("reduction", op);
  }

  int n_ = 1;
  float exact_ = 1;  // the reciprocal, which is exact for a power of two
  double wide_ = 1;
};

}  // namespace jaxreduce
