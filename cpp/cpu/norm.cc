#include "cpu/norm.h"

#include <algorithm>
#include <vector>

#include "cpu/quantize.h"
#include "cpu/vectorized.h"

namespace jaxreduce::cpu {
namespace {

// `terms` has room for twice `count` values and one more for each level of the tree.
float SumInTree(float* terms, int count) {
  for (; count > 1; count = (count + 1) / 2) {
    terms[count] = 0;
    float* __restrict sums = terms + count + 1;
    for (int i = 0; i < (count + 1) / 2; ++i) sums[i] = terms[2 * i] + terms[2 * i + 1];
    terms = sums;
  }
  return terms[0];
}

template <class Format>
void Normalize(Dtype dtype, const Norm norm, const NormBuffers& buffers, int64_t row,
               const void* sums, void* totals) {
  using Bits = typename Format::Bits;
  const int64_t first = row * norm.stride;
  const Bits* sum = static_cast<const Bits*>(sums) + first;
  const Bits* residual = static_cast<const Bits*>(buffers.residual) + first;
  std::vector<Bits> values(norm.stride);
  std::vector<float> squares(2 * norm.stride + 64);
  for (int i = 0; i < norm.stride; ++i) {
    values[i] = Format::Round(Format::Widen(sum[i]) + Format::Widen(residual[i]));
    squares[i] = Format::Widen(values[i]) * Format::Widen(values[i]);
  }
  std::ranges::copy(values, static_cast<Bits*>(totals) + first);

  const float inverse_rms = norm.InverseRms(SumInTree(squares.data(), norm.stride));
  auto scale = [&]<class WeightFormat>(WeightFormat) {
    const auto* weight = static_cast<const typename WeightFormat::Bits*>(buffers.weight);
    for (int i = 0; i < norm.stride; ++i) {
      values[i] =
          Format::Round(Format::Widen(values[i]) * inverse_rms * WeightFormat::Widen(weight[i]));
    }
  };
  norm.float32_weight ? scale(Float32{}) : scale(Format{});
  if (norm.fp8) {
    buffers.scales[row] = QuantizeToken(dtype, Fp8::kE4M3Fn, values.data(), norm.stride, INFINITY,
                                        static_cast<uint8_t*>(buffers.normed) + first);
  } else {
    std::ranges::copy(values, static_cast<Bits*>(buffers.normed) + first);
  }
}

}  // namespace

JR_VECTORIZED void NormalizeRow(Dtype dtype, const Norm& norm, const NormBuffers& buffers,
                                int64_t row, const void* sums, void* totals) {
  WithFormat(dtype, [&]<class Format>(Format) {
    Normalize<Format>(dtype, norm, buffers, row, sums, totals);
  });
}

}  // namespace jaxreduce::cpu
