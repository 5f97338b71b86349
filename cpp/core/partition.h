// How work is divided among ranks.
#pragma once

#include <algorithm>
#include <cstdint>

namespace jaxreduce {

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t step) { return CeilDiv(a, step) * step; }
constexpr int64_t RoundDown(int64_t a, int64_t step) { return a / step * step; }

// Covers [0, total) with one chunk per rank. All chunks have the same length, so a kernel needs no
// bounds for each rank. If the ranks don't divide the total, the last chunks start earlier and
// overlap. The sums in an overlap are computed twice, with the same bits.
struct Chunks {
  int64_t total;
  int64_t length;

  static constexpr Chunks Cover(int64_t total, int ranks, int64_t alignment) {
    return {total, std::min(total, RoundUp(CeilDiv(total, ranks), alignment))};
  }

  constexpr int64_t Start(int rank) const { return std::min(rank * length, total - length); }
};

}  // namespace jaxreduce
