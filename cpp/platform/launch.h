#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "gpu/comm/workspace.h"
#include "platform/check.h"

namespace jaxreduce::gpu {

struct LaunchShape {
  int grid;
  dim3 block;
  int shared_bytes = 0;
  bool in_pairs = false;         // clusters of two blocks; sm_90 and later
  bool beside_previous = false;  // starts when the kernel before it says so; sm_90 and later
};

template <class... Values>
void RequireAligned(const Values*... buffers) {
  for (const void* buffer : {static_cast<const void*>(buffers)...}) {
    if (reinterpret_cast<uintptr_t>(buffer) % kVectorBytes != 0) {
      throw Error("the buffer at ", buffer, " is not aligned to ", kVectorBytes, " bytes");
    }
  }
}

template <class Argument>
void Load(void (*kernel)(Argument)) {
  cudaFuncAttributes attributes;
  Check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel)),
        "can't load a kernel");
}

template <class Argument>
void Enqueue(void (*kernel)(Argument), const Argument& argument, cudaStream_t stream,
             LaunchShape shape) {
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (shape.in_pairs) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {2, 1, 1};
  }
  if (shape.beside_previous) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{
      dim3(shape.grid), shape.block, static_cast<size_t>(shape.shared_bytes),
      stream,           attributes,  count};
  Check(cudaLaunchKernelEx(&config, kernel, argument), "can't launch a kernel");
}

}  // namespace jaxreduce::gpu
