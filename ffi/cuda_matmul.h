// The XLA handlers for the matmuls.
#pragma once

#include <vector>

#include "export.h"

namespace jaxreduce::gpu {

std::vector<Target> MatmulTargets();

}  // namespace jaxreduce::gpu
