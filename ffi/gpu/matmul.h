// The XLA handlers for the matmuls.
#pragma once

#include <vector>

#include "ffi/common/export.h"

namespace jaxreduce::gpu {

std::vector<Target> MatmulTargets();

}  // namespace jaxreduce::gpu
