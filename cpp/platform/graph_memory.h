// XLA makes the graph of a loop's body in the loop's second turn, when kernels are already waiting.
// If the driver's memory for graphs then has to grow, it waits for those kernels and holds up every
// launch on the GPU, also those of the peers that they wait for.
#pragma once

namespace jaxreduce::gpu {

// Grows that memory on the current GPU, for as many ranks as share it. The driver keeps it.
void ReserveGraphMemory(int ranks_per_gpu);

}  // namespace jaxreduce::gpu
