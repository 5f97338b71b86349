#pragma once

#include <span>

#include "core/collective.h"
#include "gpu/collectives/plan.h"
#include "gpu/comm/lending.h"
#include "platform/runtime.h"

namespace jaxreduce::gpu {

// All of a kernel's argument but its buffers and its overlap.
KernelParams ParamsOf(const Collective& collective, const Plan& plan, const DeviceComm& device_comm,
                      std::span<const Array> arrays);

// This only enqueues a kernel, so a graph can capture it. The buffers must be aligned to 16 bytes.
// They must not overlap, but an all-reduce can be in place if the plan says so. With a `run`, the
// ranks' chunks take turns in the whole array, each with that many units.
void Launch(const Collective& collective, const Plan& plan, const DeviceComm& device_comm,
            const void* input, void* output, Stream stream, const Overlap& overlap = {},
            int64_t run = 0);

}  // namespace jaxreduce::gpu
