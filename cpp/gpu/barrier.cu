// The barrier: one round with no data.
#include "gpu/kernels.h"
#include "gpu/stream_link.cuh"

namespace jaxreduce::gpu {
namespace {

__global__ void Barrier(const __grid_constant__ Call call) {
  StreamLink link(call.endpoint, 0);
  // There is no output to turn into NaN, and going on would look like success.
  if (!link.Open() || !link.Exchange()) __trap();
  link.Close();
}

}  // namespace

Kernel BarrierKernel() { return Barrier; }

}  // namespace jaxreduce::gpu
