// chain RANKS CALLS BYTES...: microseconds per call for a chain of bare means, a line for each
// size. As in through_jax.py, which compares with this, each call reads what the last one wrote.
#include <cstdio>
#include <cstdlib>

#include "timer.h"

int main(int argc, char** argv) {
  using namespace jaxreduce;
  using namespace jaxreduce::gpu;
  if (argc < 4) return std::fputs("usage: chain RANKS CALLS BYTES...\n", stderr), 2;
  ConfigureDriver();
  const int ranks = std::atoi(argv[1]), calls = std::atoi(argv[2]);
  for (int i = 3; i < argc; ++i) {
    const int64_t bytes = std::atoll(argv[i]);
    const Collective mean{.dtype = Dtype::kBFloat16,
                          .count = bytes / 2,
                          .method = Planned("jaxreduce_all_reduce", ranks, bytes),
                          .reduce_op = ReduceOp::kMean};
    Rig rig(ranks, mean.bytes());
    std::vector<Memory> spares;
    for (int rank = 0; rank < ranks; ++rank) {
      spares.push_back(Allocate(mean.bytes(), Placement::kDevice, "a chain"));
    }
    std::vector<int> done(ranks);
    auto link = [&](int rank) {
      void* buffers[] = {rig.output(rank), spares[rank].get()};
      const int left = calls - 1 - done[rank]++;  // the last call writes the output
      rig.Run(rank, mean, left == calls - 1 ? rig.input(rank) : buffers[(left + 1) % 2],
              buffers[left % 2]);
    };
    std::printf("%f\n", CheckedMicroseconds(rig, mean, {1}, calls, link));
  }
}
