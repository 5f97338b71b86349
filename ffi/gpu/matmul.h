// The XLA handlers for the matmuls.
#pragma once

#include <vector>

#include "ffi/common/export.h"

namespace jaxreduce::gpu {

// Returns the device's GPU.
int RequireSm90(int ordinal);

void AddMatmuls(std::vector<Target>& targets);

}  // namespace jaxreduce::gpu
