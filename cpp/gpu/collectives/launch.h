#pragma once

#include "core/collective.h"
#include "gpu/collectives/plan.h"
#include "platform/runtime.h"

namespace jaxreduce::gpu {

// This only enqueues a kernel, so a graph can capture it. The buffers must be aligned to 16 bytes,
// and must not overlap.
void Launch(const Collective& collective, const Plan& plan, const DeviceComm& device_comm,
            const void* input, void* output, Stream stream, const Overlap& overlap = {});

}  // namespace jaxreduce::gpu
