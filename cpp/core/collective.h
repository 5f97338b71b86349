// The description of a call, which is the same on every rank and for every back end.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <type_traits>

#include "core/codecs/registry.h"
#include "core/dtype.h"
#include "core/reduce_op.h"

namespace jaxreduce {

inline constexpr int kMaxRanks = 8;

// kPairwise has the chunks of two-shot, and sends them to one peer at a time.
enum class Algorithm { kOneShot, kTwoShot, kPairwise };
enum class Protocol { kLowLatency, kSimple, kDirect };

// How a call runs, as jaxreduce/_src/planning has chosen. All methods give the same bits.
struct Method {
  Algorithm algorithm = Algorithm::kTwoShot;
  Protocol protocol = Protocol::kSimple;
  bool over_pcie = false;
};

enum class Operation { kAllReduce, kReduceScatter, kAllGather };
inline constexpr Operation kOperations[] = {Operation::kAllReduce, Operation::kReduceScatter,
                                            Operation::kAllGather};

// The fields have the meaning of those in jaxreduce/_src/core/collectives.py.
struct OperationTraits {
  const char* target;  // of XLA's FFI
  bool is_reduction = false;
  bool operand_has_ranks = false;
  bool result_has_ranks = false;

  // Whether the array is one equal chunk for each rank.
  constexpr bool is_chunked() const { return operand_has_ranks || result_has_ranks; }
};

constexpr OperationTraits TraitsOf(Operation operation) {
  switch (operation) {
    case Operation::kAllReduce:
      return {.target = "jaxreduce_all_reduce", .is_reduction = true};
    case Operation::kReduceScatter:
      return {
          .target = "jaxreduce_reduce_scatter", .is_reduction = true, .operand_has_ranks = true};
    case Operation::kAllGather:
      return {.target = "jaxreduce_all_gather", .result_has_ranks = true};
  }
  ThrowUnsupported("operation", operation);
}

// Calls `visit` with a std::integral_constant that holds `operation`.
template <size_t kIndex = 0, class Visit>
auto WithOperation(Operation operation, Visit visit) {
  if (operation == kOperations[kIndex]) {
    return visit(std::integral_constant<Operation, kOperations[kIndex]>{});
  }
  if constexpr (kIndex + 1 < std::size(kOperations)) {
    return WithOperation<kIndex + 1>(operation, visit);
  }
  ThrowUnsupported("operation", operation);
}

struct Collective {
  Dtype dtype;
  int64_t count;  // the values in the whole array: before a scatter, or after a gather
  Method method = {};
  Compression compression = Compression::kNone;
  Operation operation = Operation::kAllReduce;
  ReduceOp reduce_op = ReduceOp::kSum;
  bool has_nan = true;    // whether a value with all bits set is NaN, and so can report a failure
  bool in_place = false;  // whether an all-reduce writes its result over its operand

  OperationTraits traits() const { return TraitsOf(operation); }
  int64_t bytes() const { return count * SizeOf(dtype); }

  // Any other reduction is a WordOp.
  bool adds_in_float32() const {
    return !IsExtremum(reduce_op) && TraitsOf(dtype).is_float() && dtype != Dtype::kFloat64;
  }

  // The values in one rank's operand, and in its result.
  int64_t operand_count(int ranks) const { return CountOf(traits().operand_has_ranks, ranks); }
  int64_t result_count(int ranks) const { return CountOf(traits().result_has_ranks, ranks); }

 private:
  int64_t CountOf(bool has_ranks, int ranks) const {
    return has_ranks || !traits().is_chunked() ? count : count / ranks;
  }
};

// One array of a call. The arrays' descriptions differ only in their counts.
struct Array {
  Collective collective;
  const void* input;
  void* output;
};

}  // namespace jaxreduce
