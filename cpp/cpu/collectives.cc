#include "cpu/collectives.h"

#include <algorithm>
#include <cstddef>
#include <cstring>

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

auto SumFor(const Collective& c) {
  return c.compression == Compression::kNone ? Sum : CompressedSum;
}

std::byte* Output(const Collective& c, const Buffers& b, int rank, int64_t first) {
  return static_cast<std::byte*>(b.outputs[rank]) + first * SizeOf(c.dtype);
}

std::shared_ptr<Job> AllReduce(const Collective& c, const Buffers& b) {
  if (c.method.algorithm == Algorithm::kOneShot) {
    return InParts(b.ranks(), c.count, [=](int rank, int64_t first, int64_t count) {
      SumFor(c)(c, b.inputs, first, count, Output(c, b, rank, first));
    });
  }
  return InSlices(c.count, kSlice, [=](int64_t first, int64_t count) {
    SumFor(c)(c, b.inputs, first, count, Output(c, b, 0, first));
    for (int to = 1; to < b.ranks(); ++to) {
      std::memcpy(Output(c, b, to, first), Output(c, b, 0, first), count * SizeOf(c.dtype));
    }
  });
}

std::shared_ptr<Job> ReduceScatter(const Collective& c, const Buffers& b) {
  const int64_t chunk = c.count / b.ranks();
  return InParts(b.ranks(), chunk, [=](int rank, int64_t first, int64_t count) {
    SumFor(c)(c, b.inputs, rank * chunk + first, count, Output(c, b, rank, first));
  });
}

std::shared_ptr<Job> AllGather(const Collective& c, const Buffers& b) {
  const int64_t chunk = c.count / b.ranks(), size = SizeOf(c.dtype);
  return InParts(b.ranks(), chunk, [=](int from, int64_t first, int64_t count) {
    const std::byte* source = static_cast<const std::byte*>(b.inputs[from]) + first * size;
    for (int to = 0; to < b.ranks(); ++to) {
      Transfer(c.dtype, c.compression, source, count * size,
               Output(c, b, to, from * chunk + first));
    }
  });
}

}  // namespace

std::shared_ptr<Job> MakeJob(const Collective& collective, Buffers buffers) {
  switch (collective.operation) {
    case Operation::kAllReduce:
      return AllReduce(collective, buffers);
    case Operation::kReduceScatter:
      return ReduceScatter(collective, buffers);
    case Operation::kAllGather:
      return AllGather(collective, buffers);
  }
  ThrowUnsupported("operation", collective.operation);
}

std::shared_ptr<Job> MakeCombinedJob(const Buffers& buffers) {
  std::vector<std::shared_ptr<Job>> jobs;
  for (size_t i = 0; i < buffers.arrays[0].size(); ++i) {
    Buffers of_one;
    for (std::span<const Array> arrays : buffers.arrays) {
      of_one.inputs.push_back(arrays[i].input);
      of_one.outputs.push_back(arrays[i].output);
    }
    jobs.push_back(MakeJob(buffers.arrays[0][i].collective, std::move(of_one)));
  }
  return Job::Join(std::move(jobs));
}

std::shared_ptr<Job> MakeNormJob(const Collective& c, const Norm& norm, Buffers b) {
  return InSlices(norm.rows, CeilDiv(kSlice, norm.stride), [=](int64_t first, int64_t count) {
    // The last rank's total holds the sums until the others have used them.
    auto* sums = static_cast<std::byte*>(b.outputs.back());
    SumFor(c)(c, b.inputs, first * norm.stride, count * norm.stride,
              sums + first * norm.stride * SizeOf(c.dtype));
    for (size_t rank = 0; rank < b.outputs.size(); ++rank) {
      for (int64_t row = first; row < first + count; ++row) {
        NormalizeRow(c.dtype, norm, b.norms[rank], row, sums, b.outputs[rank]);
      }
    }
  });
}

}  // namespace jaxreduce::cpu
