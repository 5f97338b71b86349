// The number formats. Conversions round to nearest even and keep subnormals, signed zeros and NaN.
// The host versions have no branches, so that loops over them vectorize.
#pragma once

#include <cstdint>

#include "platform/error.h"
#include "platform/portable.h"

namespace jaxreduce {

// kByte stands for any type that is only moved. A complex value is two floats, and a boolean is a
// kUInt8.
enum class Dtype {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kByte
};

struct Float32 {
  using Bits = uint32_t;
  static constexpr float kMax = 0x1.fffffep127f;
  static JR_INLINE float Widen(Bits bits) { return BitCast<float>(bits); }
  static JR_INLINE Bits Round(float value) { return BitCast<Bits>(value); }
};

struct BFloat16 {
  using Bits = uint16_t;
  static constexpr float kMax = 0x1.fep127f;
  static JR_INLINE float Widen(Bits bits) { return BitCast<float>(uint32_t{bits} << 16); }

  static JR_INLINE Bits Round(float value) {
#ifdef JR_ON_DEVICE
    return DeviceRoundBFloat16(value);
#else
    const auto bits = BitCast<uint32_t>(value);
    const uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
    return static_cast<Bits>((value != value ? 0x7fffffff : rounded) >> 16);
#endif
  }
};

struct Float16 {
  using Bits = uint16_t;
  static constexpr float kMax = 65504;

  static JR_INLINE float Widen(Bits bits) {
#ifdef JR_ON_DEVICE
    return DeviceWidenFloat16(bits);
#else
    const int32_t magnitude = bits & 0x7fff;
    const int32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * kRebias : kRebias);
    const auto subnormal = BitCast<int32_t>(static_cast<float>(magnitude) * 0x1p-24f);
    return BitCast<float>((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000u) << 16);
#endif
  }

  static JR_INLINE Bits Round(float value) {
#ifdef JR_ON_DEVICE
    return DeviceRoundFloat16(value);
#else
    const auto bits = BitCast<uint32_t>(value);
    const int32_t magnitude = bits & 0x7fffffff;
    const int32_t normal = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so the addition rounds for us.
    const int32_t subnormal = BitCast<int32_t>(BitCast<float>(magnitude) + 0.5f) - 0x3f000000;
    const int32_t finite = magnitude < 0x38800000 ? subnormal : normal;
    const int32_t half = magnitude > 0x7f800000 ? 0x7fff : finite < 0x7c00 ? finite : 0x7c00;
    return static_cast<Bits>(half | (bits >> 16 & 0x8000));
#endif
  }

 private:
  static constexpr int32_t kRebias = (127 - 15) << 23;
};

// Calls `visit` with a value of the format that `dtype` names.
template <class Visit>
auto WithFormat(Dtype dtype, Visit visit) {
  if (dtype == Dtype::kFloat32) return visit(Float32{});
  if (dtype == Dtype::kFloat16) return visit(Float16{});
  if (dtype == Dtype::kBFloat16) return visit(BFloat16{});
  ThrowUnsupported("dtype", dtype);
}

// The same within a kernel that serves every format. The host has checked `dtype`.
template <bool kMayBeFloat16 = true, class Visit>
JR_TAKES_LAMBDA auto InFormat(Dtype dtype, Visit visit) {
  if (dtype == Dtype::kBFloat16) return visit(BFloat16{});
  return kMayBeFloat16 && dtype == Dtype::kFloat16 ? visit(Float16{}) : visit(Float32{});
}

struct DtypeTraits {
  int bytes;
  bool is_signed = false;
  uint64_t infinity = 0;  // its bits, in a float

  constexpr bool is_float() const { return infinity != 0; }
};

constexpr DtypeTraits TraitsOf(Dtype dtype) {
  switch (dtype) {
    case Dtype::kFloat32:
      return {4, true, 0x7f800000};
    case Dtype::kFloat16:
      return {2, true, 0x7c00};
    case Dtype::kBFloat16:
      return {2, true, 0x7f80};
    case Dtype::kFloat64:
      return {8, true, 0x7ff0000000000000};
    case Dtype::kInt8:
      return {1, true};
    case Dtype::kInt16:
      return {2, true};
    case Dtype::kInt32:
      return {4, true};
    case Dtype::kInt64:
      return {8, true};
    case Dtype::kUInt8:
    case Dtype::kByte:
      return {1};
    case Dtype::kUInt16:
      return {2};
    case Dtype::kUInt32:
      return {4};
    case Dtype::kUInt64:
      return {8};
  }
  ThrowUnsupported("dtype", dtype);
}

constexpr int SizeOf(Dtype dtype) { return TraitsOf(dtype).bytes; }

// One instruction on host and device. If `a` is NaN, it gives `b`.
JR_INLINE float Least(float a, float b) {
#ifdef JR_ON_DEVICE
  return fminf(a, b);
#else
  return a < b ? a : b;
#endif
}

JR_INLINE float Clip(float x, float limit) { return -Least(-Least(x, limit), limit); }

}  // namespace jaxreduce
