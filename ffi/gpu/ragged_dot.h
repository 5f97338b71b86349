// The XLA handlers for the ragged matmul.
#pragma once

#include <vector>

#include "ffi/common/export.h"

namespace jaxreduce::gpu {

void AddRaggedDot(std::vector<Target>& targets);

}  // namespace jaxreduce::gpu
