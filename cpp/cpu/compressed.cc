// CPU devices share memory, so nothing is saved here. It gives a GPU's bits without a GPU.
#include "cpu/compressed.h"

#include "core/codecs/block_int.h"

namespace jaxreduce::cpu {
namespace {

template <class Format, int kBits>
void SumBlocks(const Collective& collective, std::span<const void* const> inputs, int64_t first,
               int64_t count, void* output) {
  using Bits = typename Format::Bits;
  const Divisor divisor(collective.mean, static_cast<int>(inputs.size()));
  for (int64_t done = 0; done < count; done += kBlockValues) {
    float values[kBlockValues];
    BlockSum<kBits> sum;
    for (const void* input : inputs) {
      const Bits* block = static_cast<const Bits*>(input) + first + done;
      for (int i = 0; i < kBlockValues; ++i) values[i] = Format::Widen(block[i]);
      sum.Add(Block<kBits>::Encode(values));
    }
    sum.template Take<Format>(divisor, values);
    if (collective.operation == Operation::kAllReduce) {
      Block<kBits>::Encode(values).template Decode<Format>(values);
    }
    Bits* results = static_cast<Bits*>(output) + done;
    for (int i = 0; i < kBlockValues; ++i) results[i] = Format::Round(values[i]);
  }
}

}  // namespace

void CompressedSum(const Collective& collective, std::span<const void* const> inputs, int64_t first,
                   int64_t count, void* output) {
  WithFormat(collective.dtype, [&]<class Format>(Format) {
    WithCodeBits(collective.compression, [&]<class Bits>(Bits) {
      SumBlocks<Format, Bits::value>(collective, inputs, first, count, output);
    });
  });
}

}  // namespace jaxreduce::cpu
