// A chunk that does not lie in one piece: equal runs of units, with equal gaps between them.
#pragma once

#include <algorithm>
#include <cstdint>

#include "platform/error.h"
#include "platform/portable.h"

namespace jaxreduce::gpu {

// The default has no gaps.
class Runs {
 public:
  Runs() = default;

  // For a chunk of `length` units. A run begins every `pitch` units.
  Runs(int64_t length, int64_t run, int64_t pitch) {
    if (run == length) return;
    if (run < 2 || length % run || std::max(length, pitch) > UINT32_MAX) {
      throw Error("a chunk of ", length, " units can't be made of runs of ", run);
    }
    inverse_ = UINT64_MAX / run + 1;
    gap_ = pitch - run;
  }

  // Where unit i of the chunk lies. The high half of the product is exactly i / run.
  JR_INLINE int64_t operator()(int64_t i) const {
    const uint64_t low = static_cast<uint32_t>(i);
    const uint32_t runs = (low * (inverse_ >> 32) + (low * uint32_t(inverse_) >> 32)) >> 32;
    return i + uint64_t{runs} * gap_;
  }

 private:
  uint64_t inverse_ = 0;
  uint32_t gap_ = 0;
};

}  // namespace jaxreduce::gpu
