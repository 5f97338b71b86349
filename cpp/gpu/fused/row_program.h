// The arithmetic around a sum, as data: elementwise operations and reductions along a row.
//
// A program works on one row at a time. Each instruction changes the row's current value, in
// float32, and can round it to a narrower type. The pass's assembling.py writes them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jaxreduce::gpu {

inline constexpr int kMaxRowInstructions = 96, kMaxRowArrays = 16, kRowSlots = 8;
inline constexpr int kRowValues = 16;  // of a row that a thread has

#define JR_ROW_OPERATIONS(X)                                                                    \
  /* These move the value, from the operand or to it. */                                        \
  X(load) X(store)                                                                              \
  /* These combine it with the operand. A comparison gives 0 or 1. `where` keeps the value if   \
     the operand is not 0, and else gives -0. `unless` does the opposite. */                    \
  X(add) X(subtract) X(multiply) X(divide) X(maximum) X(minimum)                                \
  X(less) X(less_equal) X(equal) X(not_equal) X(where) X(unless)                                \
  /* These have no operand. */                                                                  \
  X(convert) X(negate) X(abs) X(exponential) X(sqrt) X(rsqrt) X(tanh) X(erf) X(row_sum) X(row_max)

#define JR_ENUMERATOR(name) name,
enum class RowOperation : uint8_t { JR_ROW_OPERATIONS(JR_ENUMERATOR) };
#undef JR_ENUMERATOR

// It begins as Dtype does. FP8 is only stored.
enum class RowType : uint8_t { kFloat32, kFloat16, kBFloat16, kE4M3Fn };

// kSum is what the ranks exchange. A program stores its term there, and later loads the total.
enum class RowPlace : uint8_t { kNone, kConstant, kSlot, kArray, kSum };

struct RowInstruction {
  RowOperation operation;
  RowType rounding;
  bool swaps;  // whether the operand comes first
  RowPlace place;
  int32_t operand;  // the bits of a constant, or the number of a slot or an array
};

// Value [row, column] is the float32 sum of data[part * part_stride + row * row_stride + column]
// over the parts. Without `has_columns`, a row has one value.
struct RowArray {
  std::byte* data;
  RowType type;
  bool has_columns, is_result;
  int parts, part_stride, row_stride;
};

struct RowProgram {
  int rows, width;  // which is a multiple of 8
  int length, length_before_sum;
  int array_count;
  RowType sum_type;
  RowArray arrays[kMaxRowArrays];
  RowInstruction code[kMaxRowInstructions];
};

}  // namespace jaxreduce::gpu
