// The arithmetic around a sum, as data. The pass's assembling.py writes it.
//
// A program works on one row at a time, in float32. It has the row's current values, one copy of
// them that it can keep, and some scalars. Each instruction can round its result to a narrower
// type.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jaxreduce::gpu {

inline constexpr int kMaxRowInstructions = 48, kMaxRowArrays = 16, kRowScalars = 32;
inline constexpr int kRowValues = 16;  // of a row that a thread has

// clang-format off
#define JR_ROW_OPERATIONS(X)                                                                       \
  /* For the row and for scalars. A row is never divided by an array. */                           \
  X(add) X(subtract) X(multiply) X(divide) X(maximum) X(minimum) X(convert) X(load) X(store)       \
  /* For the row. A look-up takes the bits of each value, in the `array_rounding`, as an index. */ \
  X(keep) X(recall) X(look_up)                                                                     \
  /* For scalars. A comparison gives 0 or 1. `where` gives the left one if the right one is not 0, \
     and else -0. `unless` does the opposite. */                                                   \
  X(sqrt) X(rsqrt) X(less) X(less_equal) X(equal) X(not_equal) X(where) X(unless)                  \
  /* From the row to a scalar. Each square first gets the `array_rounding`. */                     \
  X(row_sum) X(sum_of_squares) X(largest_magnitude)
// clang-format on

#define JR_ENUMERATOR(name) name,
enum class RowOperation : uint8_t { JR_ROW_OPERATIONS(JR_ENUMERATOR) };
#undef JR_ENUMERATOR

// It begins as Dtype does. FP8 is only stored.
enum class RowType : uint8_t { kFloat32, kFloat16, kBFloat16, kE4M3Fn };

// These stand for an array. A program stores its term as the sum, and later loads the total there.
inline constexpr int8_t kNoArray = -1, kTheSum = -2, kTheKept = -3;
inline constexpr int8_t kTheRow = -1;  // stands for a scalar

// For a scalar: scalars[target] = scalars[left] (operation) scalars[right].
// For the row: values = values (operation) (array_rounding(array + offset) * scalars[right]).
struct alignas(4) RowInstruction {
  RowOperation operation;
  RowType rounding = RowType::kFloat32;
  int8_t target = kTheRow, left = 0, right = 0, array = kNoArray;
  RowType array_rounding = RowType::kFloat32;
  float offset = -0.0f;
};

// Value [row, column] is the float32 sum of data[part * part_stride + row * row_stride + column]
// over the parts. Only the operation `load` takes several parts, or what the call itself writes.
struct RowArray {
  std::byte* data;
  RowType type;
  int parts, part_stride, row_stride;
};

struct RowProgram {
  int rows, width;  // which is a multiple of 8
  int length, length_before_sum;
  RowType sum_type;
  float scalars[kRowScalars];  // at the start; no instruction overwrites a constant
  RowArray arrays[kMaxRowArrays];
  RowInstruction code[kMaxRowInstructions];
};

}  // namespace jaxreduce::gpu
