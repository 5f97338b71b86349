// Q8, Q6 and Q4: 32 values become 32 integer codes and one bfloat16 scale.
// docs/reference/numerics.md defines the format, and numerics/codecs/block_int.py is its JAX twin.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/dtype.h"
#include "core/reduce_op.h"
#include "platform/portable.h"

namespace jaxreduce {

inline constexpr int kIntBlockValues = 32;

template <int kBits>
struct IntBlock {
  static constexpr int kOffset = 1 << (kBits - 1);  // codes run from -kOffset to kOffset - 1

  uint32_t words[kBits];  // code + kOffset for each value, from the lowest bit up
  uint16_t scale;

  // May change `values`.
  static JR_INLINE IntBlock Encode(float (&values)[kIntBlockValues]) {
    uint32_t peak = Peak(values);
    const bool finite = (peak & kMagnitude) < kInfinity;
    // Beyond the largest bfloat16, the lowest code times the scale would not be finite.
    if ((peak & kMagnitude) > kLargestPeak) [[unlikely]] {
      peak = (peak & ~kMagnitude) | kLargestPeak;
      JR_UNROLL for (float& value : values) value = Clip(value, finite ? BFloat16::kMax : 0);
    }
    IntBlock block = Quantize(values, ScaleFor(peak));
    if (!finite) block.scale = kNaN;
    return block;
  }

  // Code i, as a float. Its bits go into the mantissa of a power of two, which is then subtracted.
  JR_INLINE float Code(int i) const {
    const int half = i * kBits / 16, shift = i * kBits % 16;
    const uint32_t next = half % 2 && half / 2 + 1 < kBits ? words[half / 2 + 1] << 16 : 0;
    const uint32_t window = half % 2 ? words[half / 2] >> 16 | next : words[half / 2];
    const uint32_t carrier = (127 + 23 - shift) << 23;
    return BitCast<float>(AndOr(window, (2 * kOffset - 1) << shift, carrier)) -
           (BitCast<float>(carrier) + kOffset);
  }

  // The values are finite in `Format` if the encoded block was finite.
  template <class Format>
  JR_INLINE void Decode(float (&values)[kIntBlockValues]) const {
    const float step = BFloat16::Widen(scale);
    JR_UNROLL for (int i = 0; i < kIntBlockValues; ++i) values[i] = Code(i) * step + 0.0f;
    if (Format::kMax < BFloat16::kMax && std::fabs(step) * kOffset > Format::kMax) [[unlikely]] {
      JR_UNROLL for (float& value : values) value = Clip(value, Format::kMax);
    }
  }

 private:
  static constexpr uint32_t kMagnitude = 0x7fffffff;
  static constexpr uint32_t kInfinity = 0x7f800000;
  static constexpr uint32_t kLargestPeak = 0x7f7f0000;
  static constexpr uint16_t kNaN = 0x7fc0;

  // The bits of the value with the largest magnitude. A tie goes to the negative value. Positive
  // floats are the largest signed integers, and negative floats are the largest unsigned ones.
  static JR_INLINE uint32_t Peak(const float (&values)[kIntBlockValues]) {
    int32_t positive = 0;
    uint32_t negative = 0;
    JR_UNROLL for (float value : values) {
      positive = BitCast<int32_t>(value) > positive ? BitCast<int32_t>(value) : positive;
      negative = BitCast<uint32_t>(value) > negative ? BitCast<uint32_t>(value) : negative;
    }
    return static_cast<int32_t>(negative & kMagnitude) >= positive ? negative : positive;
  }

  // At least 2^-122, so that its reciprocal is finite and IntBlockSum meets no subnormal.
  static JR_INLINE uint16_t ScaleFor(uint32_t peak) {
    constexpr uint32_t kSmallestPeak = (kBits + 4) << 23;
    if ((peak & kMagnitude) < kSmallestPeak) peak = (peak & ~kMagnitude) | kSmallestPeak;
    return BFloat16::Round(BitCast<float>(peak) * (-1.0f / kOffset));
  }

  static JR_INLINE IntBlock Quantize(const float (&values)[kIntBlockValues], uint16_t scale) {
    // Floats next to this are 1 apart, so adding it rounds to nearest even.
    constexpr float kRounder = 0x1.8p23f;
    const float inverse = 1 / BFloat16::Widen(scale);
    IntBlock block{{}, scale};
    JR_UNROLL for (int i = 0; i < kIntBlockValues; ++i) {
      // The peak gives the lowest code. Only its mirror image can be out of range.
      const float steps = Least(values[i] * inverse, kOffset - 1);
      const uint32_t field =
          BitCast<uint32_t>(steps + (kRounder + kOffset)) - BitCast<uint32_t>(kRounder);
      const int word = i * kBits / 32, shift = i * kBits % 32;
      block.words[word] += field << shift;
      if (shift + kBits > 32) block.words[word + 1] += field >> (32 - shift);
    }
    return block;
  }
};

// The float32 sums of blocks, added in the order given.
template <int kBits>
class IntBlockSum {
 public:
  JR_INLINE void Add(const IntBlock<kBits>& block) {
    // A code times a scale is exact, so a fused multiply-add changes nothing.
    const float step = BFloat16::Widen(block.scale) * kShrink;
    JR_UNROLL for (int i = 0; i < kIntBlockValues; ++i) sums_[i] += block.Code(i) * step;
    steps_ += std::fabs(step);
  }

  // Resets the sums. A sum beyond the range of `Format` is infinite, unless quantization
  // error can have put it there.
  template <class Format>
  JR_INLINE void Take(const Divisor& divisor, float (&values)[kIntBlockValues]) {
    constexpr float kLimit = Format::kMax * kShrink;
    divisor.Apply(sums_, kIntBlockValues);
    if (steps_ > kLimit / (2 * IntBlock<kBits>::kOffset)) [[unlikely]] {
      const float slack = steps_ * kWorstError;
      JR_UNROLL for (float& sum : sums_) {
        sum = std::fabs(sum) - kLimit > slack ? sum * INFINITY : Clip(sum, kLimit);
      }
    }
    JR_UNROLL for (int i = 0; i < kIntBlockValues; ++i) values[i] = sums_[i] * (1 / kShrink);
    *this = {};
  }

 private:
  // The sums are kept this much smaller, which is exact and leaves room for the error.
  static constexpr float kShrink = 1.0f / 16;
  // In steps: one for clipping, and more where the scale was rounded down.
  static constexpr float kWorstError = 1 + IntBlock<kBits>::kOffset / 128.0f;

  float sums_[kIntBlockValues] = {};
  float steps_ = 0;
};

template <int kBits>
struct BlockInt {
  static constexpr char kName[] = {'q', '0' + kBits, '\0'};
  static constexpr int kValues = kIntBlockValues;
  using Block = IntBlock<kBits>;
  using Sum = IntBlockSum<kBits>;
};

}  // namespace jaxreduce
