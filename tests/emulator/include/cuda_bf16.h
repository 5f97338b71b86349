// Stands in for CUDA's bfloat16, with the conversions of the CPU back end.
#pragma once

#include "core/dtype.h"

struct alignas(4) __nv_bfloat162 {
  uint16_t x, y;
};

inline __nv_bfloat162 __floats2bfloat162_rn(float x, float y) {
  return {jaxreduce::BFloat16::Round(x), jaxreduce::BFloat16::Round(y)};
}

inline __nv_bfloat162 __hsub2(__nv_bfloat162 a, __nv_bfloat162 b) {
  using jaxreduce::BFloat16;
  return {BFloat16::Round(BFloat16::Widen(a.x) - BFloat16::Widen(b.x)),
          BFloat16::Round(BFloat16::Widen(a.y) - BFloat16::Widen(b.y))};
}
