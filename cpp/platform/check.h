#pragma once

#include <cuda_runtime.h>

#include "platform/error.h"

namespace jaxreduce::gpu {

// Throws "<what failed>: <CUDA's reason>" unless the call succeeded.
template <class... Parts>
void Check(cudaError_t status, const Parts&... what_failed) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw Error(what_failed..., ": ", cudaGetErrorString(status));
}

}  // namespace jaxreduce::gpu
