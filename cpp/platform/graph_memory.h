// XLA builds the graph of a loop's body in the loop's second iteration, when kernels are already
// waiting. If the driver's memory for graphs has to grow then, the driver waits for those kernels.
// Meanwhile it blocks the process's launches, including those that the kernels are waiting for.
#pragma once

#include <functional>

#include "platform/runtime.h"

namespace jaxreduce::gpu {

// Grows that memory on the current GPU in advance. The driver keeps it. `enqueue` launches a kernel
// that does nothing, and whose argument is as large as any collective's.
void ReserveGraphMemory(int ranks_per_gpu, const std::function<void(Stream)>& enqueue);

}  // namespace jaxreduce::gpu
