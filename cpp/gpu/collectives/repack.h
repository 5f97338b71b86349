#pragma once

#include "core/repacking.h"
#include "platform/runtime.h"

namespace jaxreduce::gpu {

void LaunchRepack(const Repacking& repacking, Stream stream);

}  // namespace jaxreduce::gpu
