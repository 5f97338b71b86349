// Which GPU a device is, and how two GPUs are connected. These functions only query the driver.
#pragma once

#include "platform/runtime.h"
#include "runtime/devices.h"

namespace jaxreduce::gpu {

// The GPU behind one of this process's devices.
int GpuOf(int device);

// Whether two GPUs are one, or are joined by NVLink.
bool IsFasterThanPcie(int from, int to);

// The value of an `Interconnect` in jaxreduce/_src/core/topology.py.
const char* InterconnectBetween(int from, int to);

}  // namespace jaxreduce::gpu
