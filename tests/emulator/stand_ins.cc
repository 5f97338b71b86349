// For the source that would take the emulator too long to run.
#include "emulator/driver.h"
#include "platform/graph_memory.h"

namespace jaxreduce::gpu {

void ReserveGraphMemory(int ranks_per_gpu, const std::function<void(Stream)>&) {
  emulator::GrowGraphMemory(200 * ranks_per_gpu);
}

}  // namespace jaxreduce::gpu
