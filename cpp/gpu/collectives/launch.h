// Collectives among GPUs. Each function only enqueues a kernel, so it can be captured in a graph.
#pragma once

#include <cuda_runtime.h>

#include "core/collective.h"
#include "gpu/collectives/plan.h"
#include "gpu/comm/communicator.h"

namespace jaxreduce::gpu {

// Call before the group's first launch: loading a kernel later could wait for one that waits for
// it.
void LoadKernels(const Communicator& comm);

// The buffers must be aligned to 16 bytes, and must not overlap.
void Launch(const Collective& collective, const Plan& plan, const DeviceComm& device_comm,
            const void* input, void* output, cudaStream_t stream, const Overlap& overlap = {});

// Later calls on this stream pair only with those of the same run.
void LaunchBeginRun(const DeviceComm& device_comm, int64_t run, cudaStream_t stream);

void LaunchBarrier(const DeviceComm& device_comm, cudaStream_t stream);

}  // namespace jaxreduce::gpu
