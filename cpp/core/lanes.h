// Arithmetic on all the unsigned integers in a 64-bit word at once.
#pragma once

#include <cstdint>

#include "platform/portable.h"

namespace jaxreduce {

// The width of a lane is known only at run time, so the same instructions serve every dtype.
class Lanes {
 public:
  Lanes() = default;
  explicit Lanes(int bytes) : top_(8 * bytes - 1) { signs_ = Repeat(uint64_t{1} << top_); }

  uint64_t Repeat(uint64_t lane) const {
    return ~uint64_t{0} / (~uint64_t{0} >> (63 - top_)) * lane;
  }

  // The highest bit of each lane.
  JR_INLINE uint64_t signs() const { return signs_; }

  // All other bits of the lanes whose highest bit is set.
  JR_INLINE uint64_t BelowSigns(uint64_t a) const { return (a & signs_) - ((a & signs_) >> top_); }

  // These two wrap around. They treat the highest bits apart, so that no carry leaves its lane.
  JR_INLINE uint64_t Add(uint64_t a, uint64_t b) const {
    return ((a & ~signs_) + (b & ~signs_)) ^ ((a ^ b) & signs_);
  }

  JR_INLINE uint64_t Subtract(uint64_t a, uint64_t b) const {
    return ((a | signs_) - (b & ~signs_)) ^ (~(a ^ b) & signs_);
  }

  JR_INLINE uint64_t Max(uint64_t a, uint64_t b) const {
    const uint64_t borrows = ((~a & b) | (~(a ^ b) & Subtract(a, b))) & signs_;
    return a ^ ((a ^ b) & (borrows | BelowSigns(borrows)));
  }

 private:
  uint64_t signs_ = 0;
  int top_ = 0;
};

}  // namespace jaxreduce
