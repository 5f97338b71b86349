// Describes matrices in global memory to the TMA unit of sm_90, which moves them in boxes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "platform/portable.h"

namespace jaxreduce::gpu {

// In shared memory, a box is row-major. Rows of 64 or 128 bytes are swizzled.
struct Box {
  int rows, columns, value_bytes;

  JR_INLINE constexpr int row_bytes() const { return columns * value_bytes; }
  JR_INLINE constexpr int bytes() const { return rows * row_bytes(); }

  // Where a byte of a row lies.
  JR_INLINE constexpr int Offset(int row, int byte) const {
    const int plain = row * row_bytes() + byte;
    return row_bytes() > 128 ? plain : plain ^ (plain >> 3 & (row_bytes() - 16));
  }
};

// Row-major matrices, which may overlap.
struct Stack {
  const void* data;
  int64_t columns, rows, layers = 1, rows_between_layers = rows;
};

// A kernel reads it from its argument. A load gives zeros for what lies outside the matrix.
struct alignas(64) TensorMap {
  std::byte opaque[128];
};

TensorMap MakeTensorMap(const Stack& stack, Box box);

}  // namespace jaxreduce::gpu
