// A collective on any number of arrays, of any sizes, which are read and written where they lie.
#pragma once

#include <span>

#include "core/collective.h"
#include "gpu/comm/shape.h"
#include "platform/runtime.h"

namespace jaxreduce::gpu {

// An all-reduce may be in place.
void LaunchArrays(std::span<const Array> arrays, const CommShape& shape, const DeviceComm& comm,
                  Stream stream);

}  // namespace jaxreduce::gpu
