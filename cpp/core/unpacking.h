// How a collective's packed result is cut into the arrays of a pytree.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace jaxreduce {

// One array. It has a part in each row of the packed result.
struct Piece {
  const std::byte* source;  // in the first row
  std::byte* target;
  int64_t bytes;  // in each row
};

struct Unpacking {
  int rows;        // one for each rank after a gather, and otherwise one
  int64_t stride;  // bytes from one row to the next
  std::vector<Piece> pieces;
};

}  // namespace jaxreduce
