// chain RANKS CALLS BYTES...: microseconds a call for a chain of bare kernels, a line for each
// size. through_jax.py compares with this.
#include <cstdio>
#include <cstdlib>

#include "timer.cuh"

int main(int argc, char** argv) {
  using namespace jaxreduce;
  using namespace jaxreduce::gpu;
  if (argc < 4) return std::fputs("usage: chain RANKS CALLS BYTES...\n", stderr), 2;
  ConfigureDriver();
  for (int i = 3; i < argc; ++i) {
    const Collective collective{Dtype::kBFloat16, std::atoll(argv[i]) / 2};
    Rig rig(std::atoi(argv[1]), collective.bytes());
    std::printf("%f\n", CheckedMicroseconds(rig, collective, {1}, std::atoi(argv[2]),
                                            [&](int rank) { rig.Run(rank, collective); }));
  }
}
