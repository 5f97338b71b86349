// Stands in for CUDA's float16, with the conversions of the CPU back end.
#pragma once

#include "core/dtype.h"

struct alignas(4) __half2 {
  uint16_t x, y;
};

inline __half2 __floats2half2_rn(float x, float y) {
  return {jaxreduce::Float16::Round(x), jaxreduce::Float16::Round(y)};
}

inline __half2 __hsub2(__half2 a, __half2 b) {
  using jaxreduce::Float16;
  return {Float16::Round(Float16::Widen(a.x) - Float16::Widen(b.x)),
          Float16::Round(Float16::Widen(a.y) - Float16::Widen(b.y))};
}
