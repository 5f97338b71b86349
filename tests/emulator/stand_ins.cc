// For the sources that would take the emulator too long to run, or that only call the driver.
#include "emulator/driver.h"
#include "platform/graph_memory.h"
#include "platform/reach.h"
#include "platform/tma.cuh"

namespace jaxreduce::gpu {

void ReserveGraphMemory(int ranks_per_gpu, const std::function<void(Stream)>&) {
  emulator::GrowGraphMemory(200 * ranks_per_gpu);
}

TensorMap MakeTensorMap(const Stack& stack, Box box) {
  return BitCast<TensorMap>(DescribedTensor{stack, box});
}

// XLA's CPU buffers count as GPU memory.
bool Reach::Includes(const void* address) { return !emulator::IsPinnedHost(address); }

}  // namespace jaxreduce::gpu
