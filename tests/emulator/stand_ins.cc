// For the sources that the emulator can't build.
#include "gpu/gemm/gemm.h"
#include "platform/error.h"
#include "platform/graph_memory.h"

namespace jaxreduce::gpu {

void ReserveGraphMemory(int) {}  // there are no graphs

// The emulated GPUs are sm_80, so nothing should come here.
void sm90::LoadGemms() { throw Error("the emulator has no sm_90 matmul"); }
void sm90::LaunchGemm(const Gemm&, cudaStream_t) { LoadGemms(); }

}  // namespace jaxreduce::gpu
