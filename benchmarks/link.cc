// Prints the copy engines' bytes per microsecond from host memory: alone, and with as much going
// back.
#include <cstdio>

#include "timer.h"

int main() {
  using namespace jaxreduce::gpu;
  constexpr int64_t kBytes = 64 << 20;
  ConfigureDriver();
  Rig rig(2, kBytes);
  const Memory host[] = {HostTransport().AllocateWorkspace(kBytes),
                         HostTransport().AllocateWorkspace(kBytes)};
  for (bool both_ways : {false, true}) {
    auto copy = [&](int r) {
      void *device = rig.output(r), *pinned = host[r].get();
      if (r == 1 && !both_ways) return;
      Check(cudaMemcpyAsync(r ? pinned : device, r ? device : pinned, kBytes, cudaMemcpyDefault,
                            rig.stream(r)),
            "can't copy");
    };
    std::printf("%f\n", kBytes / Microseconds(rig, 4, copy));
  }
}
