// The usual beginnings of a RowProgram, as straight code.
//
// The machine spends most of an instruction's time on deciding what it is. A shortcut has a fixed
// sequence of operations on float32 and bfloat16 instead, and leaves out those that a program
// lacks. It takes a program's instructions as long as they come in its order. The machine runs the
// rest.
#pragma once

#include "gpu/fused/row_machine.cuh"

namespace jaxreduce::gpu {

struct Known {
  RowOperation operation;
  bool is_scalar = false;
};

template <Known... kSequence>
class Shortcut {
 public:
  Shortcut() = default;

  // For the instructions from `begin` to `end`.
  Shortcut(const RowProgram& program, int begin, int end) : rest_(begin), end_(end) {
    for (int place = 0; const Known known : {kSequence...}) {
      if (rest_ < end && Takes(known, program, program.code[rest_])) {
        const RowInstruction& now = program.code[rest_++];
        steps_[place] = {now, program.arrays[std::max<int>(now.array, 0)]};
        taken_ |= 1u << place;
      }
      ++place;
    }
  }

  // Starts to bring a row's operands into the caches.
  __device__ void Prefetch(const RowMachine& machine, int row) const {
    ForEach([&]<Known kKnown>(const Step& step) {
      machine.PrefetchOperand(kKnown.operation, step.instruction, step.array, row);
    });
  }

  __device__ void Run(RowMachine& machine, int row, Vector* sum) const {
    ForEach([&]<Known kKnown>(const Step& step) {
      machine.template Execute</*kIsUsual=*/true>(kKnown.operation, kKnown.is_scalar,
                                                  step.instruction, step.array, row, sum);
    });
  }

  // The instructions that are left to the machine.
  __device__ int rest() const { return rest_; }
  __device__ int end() const { return end_; }

 private:
  struct Step {
    RowInstruction instruction;
    RowArray array;
  };

  static bool Takes(Known known, const RowProgram& program, const RowInstruction& now) {
    using Op = RowOperation;
    auto kind = [&](RowOperation x) {  // a row's pairs of operations share their code
      return known.is_scalar ? x : x == Op::subtract ? Op::add : x == Op::divide ? Op::multiply : x;
    };
    auto is_usual = [](RowType x) { return x == RowType::kFloat32 || x == RowType::kBFloat16; };
    const RowType stored = now.array >= 0         ? program.arrays[now.array].type
                           : now.array == kTheSum ? program.sum_type
                                                  : RowType::kFloat32;
    return kind(now.operation) == known.operation && (now.target != kTheRow) == known.is_scalar &&
           is_usual(now.rounding) && is_usual(now.array_rounding) && is_usual(stored);
  }

  // It expands only one pack. Given a second one for the places, nvcc 12 makes them all 0.
  template <class Visit>
  __device__ __forceinline__ void ForEach(Visit visit) const {
    int place = 0;
    ((taken_ >> place & 1 ? visit.template operator()<kSequence>(steps_[place]) : void(), ++place),
     ...);
  }

  Step steps_[sizeof...(kSequence)];
  uint32_t taken_ = 0;
  int rest_, end_;
};

namespace shortcuts {

using enum RowOperation;
constexpr Known Row(RowOperation operation) { return {operation}; }
constexpr Known Scalar(RowOperation operation) { return {operation, true}; }

// A rank's term, with a scale.
using Term = Shortcut<Row(load), Row(multiply), Row(store)>;

// A scale, a bias and a residual; a mean and a variance, in two passes or in one; the norm.
using Norm =
    Shortcut<Row(load), Row(multiply), Row(add), Row(add), Row(store), Scalar(row_sum),
             Scalar(multiply), Row(add), Row(keep), Scalar(sum_of_squares), Scalar(multiply),
             Scalar(row_sum), Scalar(multiply), Scalar(multiply), Scalar(subtract), Scalar(maximum),
             Scalar(add), Scalar(sqrt), Scalar(rsqrt), Scalar(convert), Row(add), Row(multiply),
             Row(multiply), Row(add), Row(keep), Row(multiply), Row(store)>;

// One or two products, each with a scale or a bias. Either can pass through a table.
using Activation = Shortcut<Row(load), Row(multiply), Row(add), Row(look_up), Row(keep), Row(load),
                            Row(multiply), Row(add), Row(look_up), Row(multiply), Row(store)>;

}  // namespace shortcuts
}  // namespace jaxreduce::gpu
