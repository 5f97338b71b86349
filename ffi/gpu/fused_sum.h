// The handlers of a small sum with its neighbours, and of its matmul alone.
#pragma once

#include <vector>

#include "ffi/common/export.h"

namespace jaxreduce::gpu {

void AddFusedSum(std::vector<Target>& targets);

}  // namespace jaxreduce::gpu
