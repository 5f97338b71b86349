#pragma once

#include "core/unpacking.h"
#include "platform/runtime.h"

namespace jaxreduce::gpu {

// This only enqueues kernels, so a graph can capture it. Without pieces it does nothing.
void LaunchUnpack(const Unpacking& unpacking, Stream stream);

}  // namespace jaxreduce::gpu
