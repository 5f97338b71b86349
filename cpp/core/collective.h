// The description of a call, which is the same on every rank and for every back end.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "platform/portable.h"

namespace jaxreduce {

inline constexpr int kMaxRanks = 8;

enum class Operation { kAllReduce, kReduceScatter, kAllGather };
enum class Algorithm { kAuto, kOneShot, kTwoShot };
enum class Compression { kNone = 0, kQ4 = 4, kQ6 = 6, kQ8 = 8 };  // by the bits of a code

struct Collective {
  Dtype dtype;
  int64_t count;  // values in the whole array: before a scatter, after a gather
  Algorithm algorithm = Algorithm::kAuto;
  Compression compression = Compression::kNone;
  Operation operation = Operation::kAllReduce;
  bool mean = false;
  bool has_nan = true;  // whether a value with all bits set is NaN, and so can report a failure

  int64_t bytes() const { return count * SizeOf(dtype); }
};

// Where a sum starts. Adding x to it gives exactly x, also for zeros of either sign.
inline constexpr float kEmptySum = -0.0f;

// Turns float32 sums into means, with the bits of a true division: up to 8 ranks, the product with
// a float64 reciprocal rounds to the same float32 as the quotient does.
class Divisor {
 public:
  Divisor() = default;
  Divisor(bool mean, int ranks) : n_(mean ? ranks : 1), exact_(1.0f / n_), wide_(1.0 / n_) {}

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
  float exact_ = 1;  // the reciprocal of a power of two
  double wide_ = 1;
};

}  // namespace jaxreduce
