#include "cpu/sum.h"

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "core/partition.h"
#include "cpu/vectorized.h"

namespace jaxreduce::cpu {
namespace {

constexpr int kStrip = 1024;  // sums that stay in the first-level cache while the ranks go by

template <class Format>
JR_INLINE void SumAs(std::span<const void* const> inputs, int64_t first, int64_t count,
                     Divisor divisor, void* output) {
  using Bits = typename Format::Bits;
  for (int64_t done = 0; done < count; done += kStrip) {
    const int n = static_cast<int>(std::min<int64_t>(kStrip, count - done));
    float sums[kStrip];
    auto values = [&](size_t rank) {
      return static_cast<const Bits*>(inputs[rank]) + first + done;
    };
    // Two ranks a pass: half as many trips through `sums`, and two streams from memory at once.
    const Bits *a = values(0), *b = values(1);
    for (int i = 0; i < n; ++i) sums[i] = Format::Widen(a[i]) + Format::Widen(b[i]);
    size_t rank = 2;
    for (; rank + 1 < inputs.size(); rank += 2) {
      a = values(rank), b = values(rank + 1);
      for (int i = 0; i < n; ++i) sums[i] = sums[i] + Format::Widen(a[i]) + Format::Widen(b[i]);
    }
    if (rank < inputs.size()) {
      a = values(rank);
      for (int i = 0; i < n; ++i) sums[i] += Format::Widen(a[i]);
    }
    divisor.Apply(sums, n);
    Bits* results = static_cast<Bits*>(output) + done;
    for (int i = 0; i < n; ++i) results[i] = Format::Round(sums[i]);
  }
}

// `first` and `size` count bytes, and need not be whole words.
template <class Op>
JR_INLINE void ReduceWords(std::span<const void* const> inputs, int64_t first, int64_t size, Op op,
                           void* output) {
  uint64_t totals[kStrip], words[kStrip];
  for (int64_t done = 0; done < size; done += sizeof(words)) {
    const int64_t bytes = std::min<int64_t>(sizeof(words), size - done);
    const int n = static_cast<int>(CeilDiv(bytes, sizeof(uint64_t)));
    std::fill_n(totals, n, op.Start());
    words[n - 1] = 0;
    for (const void* input : inputs) {
      std::memcpy(words, static_cast<const std::byte*>(input) + first + done, bytes);
      for (int i = 0; i < n; ++i) totals[i] = op.Add(totals[i], words[i]);
    }
    for (int i = 0; i < n; ++i) totals[i] = op.Finish(totals[i]);
    std::memcpy(static_cast<std::byte*>(output) + done, totals, bytes);
  }
}

}  // namespace

JR_VECTORIZED void Sum(const Collective& collective, std::span<const void* const> inputs,
                       int64_t first, int64_t count, void* output) {
  const int ranks = static_cast<int>(inputs.size()), size = SizeOf(collective.dtype);
  if (!collective.adds_in_float32()) {
    return WordOp(collective.reduce_op, collective.dtype, ranks).With([&](auto op) {
      ReduceWords(inputs, first * size, count * size, op, output);
    });
  }
  const Divisor divisor(collective.reduce_op, ranks);
  WithFormat(collective.dtype,
             [&]<class Format>(Format) { SumAs<Format>(inputs, first, count, divisor, output); });
}

}  // namespace jaxreduce::cpu
