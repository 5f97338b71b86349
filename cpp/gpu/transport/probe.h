// Some systems report peer access and then drop the writes, because of an IOMMU or PCIe ACS. Each
// path is therefore tested once: one GPU writes a pattern, and the memory's owner reads it back.
#pragma once

#include <cstddef>

namespace jaxreduce::gpu {

inline constexpr int kPatternBytes = 4096;

// Others hang on such a write, so both of these throw after a deadline. The GPU's kernels must be
// loaded already.
void WritePattern(int gpu, std::byte* target);
bool HoldsPattern(int gpu, const std::byte* memory);

// Whether a probe has missed its deadline. Whatever waits for running kernels may then never
// return, so nothing is connected, unmapped or freed any more.
bool ProbeHangs();
void ThrowIfProbeHangs();

}  // namespace jaxreduce::gpu
