// The XLA handlers for the matmuls.
#pragma once

#include <vector>

#include "ffi/common/export.h"

namespace jaxreduce::gpu {

void AddMatmuls(std::vector<Target>& targets);

}  // namespace jaxreduce::gpu
