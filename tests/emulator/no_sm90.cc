// Stands in for cpp/gpu/sm90. The emulated cards are sm_80, so nothing should come here.
#include "core/error.h"
#include "gpu/sm90/gemm.h"

namespace jaxreduce::gpu::sm90 {

void LoadGemms() { throw Error("the emulator has no sm_90 matmul"); }
void LaunchGemm(const Gemm&, cudaStream_t) { LoadGemms(); }

}  // namespace jaxreduce::gpu::sm90
