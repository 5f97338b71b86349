#pragma once

#include "core/fp8.h"
#include "platform/runtime.h"

namespace jaxreduce::gpu {

inline constexpr int kMaxPartialMaxima = 1024;

// `maxima` is scratch memory for kMaxPartialMaxima values. It needs no clearing.
void LaunchQuantize(const Quantization& quantization, float* maxima, Stream stream);

// Each column gets the e4m3fn codes and the scale that it would get as a token. Nothing is read or
// written for a group without rows. `k` and `n` are multiples of 8.
struct WeightQuantization {
  Dtype dtype;
  int64_t groups, k, n;
  const int32_t* sizes;  // of the groups, in device memory
  const void* weights;   // [groups, k, n]
  uint8_t* codes;        // [groups, n, k]
  float* scales;         // [groups, n]
};

void LaunchQuantize(const WeightQuantization& quantization, Stream stream);

}  // namespace jaxreduce::gpu
