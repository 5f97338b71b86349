#pragma once

#include <cuda_runtime.h>

#include "core/fp8.h"

namespace jaxreduce::gpu {

inline constexpr int kMaxPartialMaxima = 1024;

// On the current GPU.
void LoadQuantizers();

// `maxima` is scratch memory for kMaxPartialMaxima values. It needs no clearing.
void LaunchQuantize(const Quantization& quantization, float* maxima, cudaStream_t stream);

}  // namespace jaxreduce::gpu
