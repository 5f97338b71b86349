// For the sources that would take the emulator too long to run, or that only query the driver.
#include "emulator/driver.h"
#include "platform/graph_memory.h"
#include "platform/reach.h"

namespace jaxreduce::gpu {

void ReserveGraphMemory(int ranks_per_gpu, const std::function<void(Stream)>&) {
  emulator::GrowGraphMemory(200 * ranks_per_gpu);
}

// XLA's CPU buffers count as GPU memory.
bool Reach::Includes(const void* address) { return !emulator::IsPinnedHost(address); }

}  // namespace jaxreduce::gpu
