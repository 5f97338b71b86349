// Takes the place of sm90/gemm.cu in a build for other GPUs.
#include "gpu/gemm/gemm.h"
#include "platform/error.h"

namespace jaxreduce::gpu::sm90 {

const bool kHasGemm = false;

void LaunchGemm(const GroupedGemm&, Stream stream) { LaunchGemm(Gemm{}, stream); }

void LaunchGemm(const Gemm&, Stream) {
  throw Error("a program needs the sm_90 GEMM, and jaxreduce was built without it");
}

}  // namespace jaxreduce::gpu::sm90
