// The kernels without data: the barrier, which is one empty round, and the start of a run.
#include "gpu/collectives/kernels.h"
#include "gpu/protocol/simple.cuh"

namespace jaxreduce::gpu {
namespace {

__global__ void Barrier(const __grid_constant__ KernelParams params) {
  SimpleProtocol protocol(params.comm, 0);
  // There is no output to turn into NaN, and going on would look like success.
  if (!protocol.Open() || !protocol.Exchange()) __trap();
  protocol.Close();
}

__global__ void BeginRun(const __grid_constant__ KernelParams params) {
  *params.comm.run = params.length;
}

}  // namespace

Kernel BarrierKernel() { return Barrier; }
Kernel BeginRunKernel() { return BeginRun; }

}  // namespace jaxreduce::gpu
