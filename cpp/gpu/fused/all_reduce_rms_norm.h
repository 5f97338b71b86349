// All-reduce, residual, RMSNorm and FP8.
#pragma once

#include <cuda_runtime.h>

#include "core/collective.h"
#include "core/norm.h"
#include "gpu/comm/communicator.h"

namespace jaxreduce::gpu {

// On the current GPU.
void LoadNorms(int ranks);

// One kernel for as many rows as the low-latency protocol takes. More, or compressed ones, get the
// usual all-reduce and then the epilogue alone, with the same bits. Rows are whole vectors.
void LaunchAllReduceNorm(const Collective& collective, const Norm& norm, const Communicator& comm,
                         const DeviceComm& device_comm, const void* input, void* total,
                         const NormBuffers& buffers, cudaStream_t stream);

}  // namespace jaxreduce::gpu
