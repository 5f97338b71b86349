// Stands in for CUDA's conversion to E4M3, which rounds to nearest even and saturates.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "vector_types.h"

using __nv_fp8_storage_t = uint8_t;
using __nv_fp8x2_storage_t = uint16_t;
enum __nv_saturation_t { __NV_SATFINITE };
enum __nv_fp8_interpretation_t { __NV_E4M3 };

inline __nv_fp8_storage_t __nv_cvt_float_to_fp8(float x, __nv_saturation_t,
                                                __nv_fp8_interpretation_t) {
  if (std::isnan(x)) return 0x7f;
  const float magnitude = std::min(std::fabs(x), 448.0f);
  const int exponent = std::ilogb(std::max(magnitude, 0x1p-6f));
  // From 8 to 16 for a normal number, so its leading bit and any carry go into the exponent.
  const int eighths = std::lrint(std::ldexp(magnitude, 3 - exponent));
  return (std::signbit(x) ? 0x80 : 0) | ((exponent + 6) * 8 + eighths);
}

inline __nv_fp8x2_storage_t __nv_cvt_float2_to_fp8x2(float2 pair, __nv_saturation_t saturation,
                                                     __nv_fp8_interpretation_t format) {
  return __nv_cvt_float_to_fp8(pair.x, saturation, format) |
         __nv_cvt_float_to_fp8(pair.y, saturation, format) << 8;
}
