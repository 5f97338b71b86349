#include "cpu/quantize.h"

#include <algorithm>
#include <cstddef>
#include <vector>

#include "core/partition.h"
#include "cpu/vectorized.h"

namespace jaxreduce::cpu {
namespace {

constexpr int64_t kQuantizeSlice = 65536;  // values

// Skips NaN. Magnitudes are ordered as their bits are, and a maximum of integers vectorizes.
JR_VECTORIZED float Amax(Dtype dtype, const void* input, int64_t count) {
  return WithFormat(dtype, [&]<class Format>(Format) {
    const auto* values = static_cast<const typename Format::Bits*>(input);
    int32_t largest = 0;
    for (int64_t i = 0; i < count; ++i) {
      const int32_t magnitude = BitCast<int32_t>(Format::Widen(values[i])) & 0x7fffffff;
      largest = std::max(largest, magnitude & -int32_t{magnitude <= 0x7f800000});
    }
    return BitCast<float>(largest);
  });
}

template <class Scale>
void Convert(Dtype dtype, Fp8 type, const void* input, int64_t count, uint8_t* __restrict codes,
             Scale scale) {
  WithFormat(dtype, [=]<class Format>(Format) {
    const auto* values = static_cast<const typename Format::Bits*>(input);
    auto convert = [=](Fp8 known) {
      for (int64_t i = 0; i < count; ++i) {
        codes[i] = RoundToFp8(known, scale(Format::Widen(values[i])));
      }
    };
    type == Fp8::kE4M3Fn ? convert(Fp8::kE4M3Fn) : convert(Fp8::kE4M3Fnuz);
  });
}

JR_VECTORIZED void Multiply(Dtype dtype, Fp8 type, const void* input, int64_t count, uint8_t* codes,
                            float factor) {
  Convert(dtype, type, input, count, codes, [=](float value) { return value * factor; });
}

JR_VECTORIZED void Divide(Dtype dtype, Fp8 type, const void* input, int64_t count, uint8_t* codes,
                          float scale) {
  Convert(dtype, type, input, count, codes, [=](float value) { return value / scale; });
}

}  // namespace

float QuantizeToken(Dtype dtype, Fp8 type, const void* input, int64_t width, float cap,
                    uint8_t* codes) {
  const float scale = DynamicScale(type, Scaling::kPerToken, Amax(dtype, input, width), cap);
  Divide(dtype, type, input, width, codes, scale);
  return scale;
}

void Quantize(const Quantization& q, const std::function<void(std::shared_ptr<Job>)>& finish) {
  auto input = [&](int64_t i) {
    return static_cast<const std::byte*>(q.input) + i * SizeOf(q.dtype);
  };
  if (q.scaling == Scaling::kPerToken) {
    return finish(
        InSlices(q.rows, CeilDiv(kQuantizeSlice, q.width), [&](int64_t first, int64_t count) {
          for (int64_t row = first; row < first + count; ++row) {
            q.scales[row] = QuantizeToken(q.dtype, q.type, input(row * q.width), q.width,
                                          *q.parameter, q.codes + row * q.width);
          }
        }));
  }
  *q.scales = *q.parameter;
  if (q.scaling == Scaling::kPerTensor) {
    std::vector<float> maxima(CeilDiv(q.width, kQuantizeSlice));
    finish(InSlices(q.width, kQuantizeSlice, [&](int64_t first, int64_t count) {
      maxima[first / kQuantizeSlice] = Amax(q.dtype, input(first), count);
    }));
    *q.scales = DynamicScale(q.type, q.scaling, std::ranges::max(maxima), *q.parameter);
  }
  finish(InSlices(q.width, kQuantizeSlice, [&](int64_t first, int64_t count) {
    Multiply(q.dtype, q.type, input(first), count, q.codes + first, 1 / *q.scales);
  }));
}

}  // namespace jaxreduce::cpu
