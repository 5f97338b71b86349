#include "cpu/collectives.h"

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <utility>

#include "core/partition.h"
#include "cpu/compressed.h"
#include "cpu/norm.h"
#include "cpu/sum.h"

namespace jaxreduce::cpu {
namespace {

constexpr int64_t kSlice = 16384;  // values; a slice's sum is still in cache when it is copied

// A job of run(part, first, count) for every slice of `parts` ranges of `length` values.
template <class Run>
std::shared_ptr<Job> InParts(int parts, int64_t length, Run run) {
  return std::make_shared<Job>(parts * CeilDiv(length, kSlice), [=](int64_t slice) {
    const int64_t first = slice / parts * kSlice;
    run(slice % parts, first, std::min(kSlice, length - first));
  });
}

}  // namespace

std::shared_ptr<Job> MakeJob(const Collective& c, Buffers b) {
  const int ranks = static_cast<int>(b.inputs.size());
  const int64_t chunk = c.count / ranks;
  const int size = SizeOf(c.dtype);
  const auto sum = c.compression == Compression::kNone ? Sum : CompressedSum;
  auto output = [size](const Buffers& b, int rank, int64_t first) {
    return static_cast<std::byte*>(b.outputs[rank]) + first * size;
  };

  if (c.operation == Operation::kAllGather) {
    return InParts(ranks, chunk, [=](int from, int64_t first, int64_t count) {
      const std::byte* source = static_cast<const std::byte*>(b.inputs[from]) + first * size;
      for (int to = 0; to < ranks; ++to) {
        std::memcpy(output(b, to, from * chunk + first), source, count * size);
      }
    });
  }
  if (c.operation == Operation::kReduceScatter) {
    return InParts(ranks, chunk, [=](int rank, int64_t first, int64_t count) {
      sum(c, b.inputs, rank * chunk + first, count, output(b, rank, first));
    });
  }
  if (c.algorithm == Algorithm::kOneShot) {
    return InParts(ranks, c.count, [=](int rank, int64_t first, int64_t count) {
      sum(c, b.inputs, first, count, output(b, rank, first));
    });
  }
  // In shared memory the second shot costs no round trip, so two-shot wins at every size.
  return InSlices(c.count, kSlice, [=](int64_t first, int64_t count) {
    sum(c, b.inputs, first, count, output(b, 0, first));
    for (int to = 1; to < ranks; ++to) {
      std::memcpy(output(b, to, first), output(b, 0, first), count * size);
    }
  });
}

std::shared_ptr<Job> MakeNormJob(const Collective& c, const Norm& norm, Buffers b) {
  const auto sum = c.compression == Compression::kNone ? Sum : CompressedSum;
  return InSlices(norm.rows, CeilDiv(kSlice, norm.stride), [=](int64_t first, int64_t count) {
    // The last rank's total holds the sums until the others have used them.
    auto* sums = static_cast<std::byte*>(b.outputs.back());
    sum(c, b.inputs, first * norm.stride, count * norm.stride,
        sums + first * norm.stride * SizeOf(c.dtype));
    for (size_t rank = 0; rank < b.outputs.size(); ++rank) {
      for (int64_t row = first; row < first + count; ++row) {
        NormalizeRow(c.dtype, norm, b.norms[rank], row, sums, b.outputs[rank]);
      }
    }
  });
}

}  // namespace jaxreduce::cpu
