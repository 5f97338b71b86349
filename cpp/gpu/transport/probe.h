// Some systems report peer access and then drop the writes, because of an IOMMU or PCIe ACS. Each
// path is therefore tested once: one GPU writes a pattern, and the memory's owner reads it back.
#pragma once

#include <cstddef>

namespace jaxreduce::gpu {

inline constexpr int kPatternBytes = 4096;

void WritePattern(int gpu, std::byte* target);
bool HoldsPattern(int gpu, const std::byte* memory);

}  // namespace jaxreduce::gpu
