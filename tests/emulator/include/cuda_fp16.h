// Stands in for CUDA's float16, with the conversions of the CPU back end.
#pragma once

#include "core/dtype.h"

struct alignas(4) __half2 {
  uint16_t x, y;
};

inline __half2 __floats2half2_rn(float x, float y) {
  return {jaxreduce::Float16::Round(x), jaxreduce::Float16::Round(y)};
}
