#pragma once

#include "core/fp8.h"
#include "platform/runtime.h"

namespace jaxreduce::gpu {

inline constexpr int kMaxPartialMaxima = 1024;

// `maxima` is scratch memory for kMaxPartialMaxima values. It needs no clearing.
void LaunchQuantize(const Quantization& quantization, float* maxima, Stream stream);

}  // namespace jaxreduce::gpu
