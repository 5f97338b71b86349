// FP8 quantization, for host and device. docs/reference/numerics.md has the formulas.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/dtype.h"
#include "platform/portable.h"

namespace jaxreduce {

enum class Fp8 { kE4M3Fn, kE4M3Fnuz };
enum class Scaling { kStatic, kPerTensor, kPerToken };

struct Quantization {
  Dtype dtype;
  Fp8 type;
  Scaling scaling;
  int64_t rows;  // one, unless each token has a scale
  int64_t width;
  const void* input;
  const float* parameter;  // the static scale, or else the cap on the maximum
  uint8_t* codes;
  float* scales;  // one per row
};

// A cap of NaN gives NaN. A token of zeros, such as padding, gets a scale that is safe to divide
// by.
JR_INLINE float DynamicScale(Fp8 type, Scaling scaling, float amax, float cap) {
  const float top = type == Fp8::kE4M3Fn ? 448 : 224;
  const float floor = scaling == Scaling::kPerToken && amax == 0 ? 1 / (top * 512) : 0x1p-126f;
  const float scale = (amax < cap ? amax : cap) / top;
  return scale < floor ? floor : scale;
}

// value / scale, with the bits of a division wherever they matter to FP8: a product with the
// reciprocal, corrected once by its exact remainder. With a tiny scale that remainder would
// underflow, so both operands are raised by a power of two first.
class DivideBy {
 public:
  JR_INLINE explicit DivideBy(float scale)
      : lift_(scale < 0x1p-64f ? 0x1p64f : 1), scale_(scale * lift_), inverse_(1 / scale_) {}

  JR_INLINE float operator()(float value) const {
    value *= lift_;
    const float rough = value * inverse_;
    const float remainder = std::fma(-rough, scale_, value);
    // Not so for zeros, infinities and NaN, whose product is right as it is.
    return std::fabs(remainder) < std::fabs(value) ? std::fma(remainder, inverse_, rough) : rough;
  }

 private:
  float lift_, scale_, inverse_;
};

// The code of a value in e4m3fnuz is that of twice the value in e4m3fn, which GPUs convert to in
// hardware. Only NaN and -0 differ.
JR_INLINE uint32_t ToFnuz(uint32_t code) { return code == 0x7f ? 0x80 : code == 0x80 ? 0 : code; }

// Clips, and rounds to nearest even. It has no branches, so that loops over it vectorize.
JR_INLINE uint8_t RoundToFp8(Fp8 type, float value) {
  constexpr int32_t kTop = 0x43e00000, kSmallestNormal = 0x3c800000, kRebias = (127 - 7) << 23;
  const auto bits = BitCast<uint32_t>(value * (type == Fp8::kE4M3Fn ? 1.0f : 2.0f));
  const int32_t magnitude = bits & 0x7fffffff;
  const int32_t clipped = magnitude < kTop ? magnitude : kTop;
  const int32_t normal = (clipped - kRebias + 0x7ffff + (clipped >> 20 & 1)) >> 20;
  // Floats next to 2^14 are 2^-9 apart, as the subnormal codes are, so the addition rounds for us.
  const int32_t subnormal = BitCast<int32_t>(BitCast<float>(clipped) + 0x1p14f) - 0x46800000;
  const uint32_t number = (clipped < kSmallestNormal ? subnormal : normal) | (bits >> 24 & 0x80);
  const uint32_t code = magnitude > 0x7f800000 ? 0x7f : number;
  return static_cast<uint8_t>(type == Fp8::kE4M3Fn ? code : ToFnuz(code));
}

// The same for two values of e4m3fn, the first in the low byte.
JR_INLINE uint32_t RoundPairToE4M3(float low, float high) {
#ifdef JR_HAS_FP8_CONVERSION
  return DeviceRoundE4M3Pair(low, high);
#else
  return RoundToFp8(Fp8::kE4M3Fn, low) | RoundToFp8(Fp8::kE4M3Fn, high) << 8;
#endif
}

}  // namespace jaxreduce
