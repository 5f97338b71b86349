#pragma once

#include <cstdint>
#include <span>

#include "core/collective.h"

namespace jaxreduce::cpu {

// Like Sum, with the values that a compressed call's quantizations leave. Whole blocks only.
void CompressedSum(const Collective& collective, std::span<const void* const> inputs, int64_t first,
                   int64_t count, void* output);

}  // namespace jaxreduce::cpu
