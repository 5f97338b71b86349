#include "cpu/collectives.h"

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <utility>

#include "core/partition.h"
#include "cpu/sum.h"

namespace jaxreduce::cpu {
namespace {

constexpr int64_t kChunk = 16384;  // values; a chunk's sum is still in cache when it is copied

void* At(void* buffer, int64_t bytes) { return static_cast<std::byte*>(buffer) + bytes; }

// Every rank's output is summed from all the inputs.
std::shared_ptr<Job> OneShot(Collective c, Buffers buffers) {
  const int64_t ranks = std::ssize(buffers.inputs);
  auto run = [c, ranks, b = std::move(buffers)](int64_t chunk) {
    const int64_t first = chunk / ranks * kChunk;
    void* output = At(b.outputs[chunk % ranks], first * SizeOf(c.dtype));
    Sum(c, b.inputs, first, std::min(kChunk, c.count - first), output);
  };
  return std::make_shared<Job>(CeilDiv(c.count, kChunk) * ranks, std::move(run));
}

// A chunk is summed once and copied to the other ranks.
std::shared_ptr<Job> TwoShot(Collective c, Buffers buffers) {
  auto run = [c, b = std::move(buffers)](int64_t chunk) {
    const int64_t first = chunk * kChunk;
    const int64_t count = std::min(kChunk, c.count - first);
    const int64_t offset = first * SizeOf(c.dtype);
    Sum(c, b.inputs, first, count, At(b.outputs[0], offset));
    for (void* output : std::span(b.outputs).subspan(1)) {
      std::memcpy(At(output, offset), At(b.outputs[0], offset), count * SizeOf(c.dtype));
    }
  };
  return std::make_shared<Job>(CeilDiv(c.count, kChunk), std::move(run));
}

}  // namespace

std::shared_ptr<Job> MakeJob(const Collective& collective, Buffers buffers) {
  // In shared memory the second shot costs no round trip, so two-shot wins at every size.
  if (collective.algorithm == Algorithm::kOneShot) return OneShot(collective, std::move(buffers));
  return TwoShot(collective, std::move(buffers));
}

}  // namespace jaxreduce::cpu
