#include "cpu/sum.h"

#include <algorithm>

// Compiles a function a second time for AVX2, and picks one when the library is loaded.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__)
#define JR_VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define JR_VECTORIZED
#endif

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

JR_VECTORIZED void SumVectorized(Dtype dtype, std::span<const void* const> inputs, int64_t first,
                                 int64_t count, Divisor divisor, void* output) {
  // A lambda for WithFormat would be a function of its own, compiled without AVX2.
  switch (dtype) {
    case Dtype::kFloat32:
      return SumAs<Float32>(inputs, first, count, divisor, output);
    case Dtype::kFloat16:
      return SumAs<Float16>(inputs, first, count, divisor, output);
    default:
      return SumAs<BFloat16>(inputs, first, count, divisor, output);
  }
}

}  // namespace

void Sum(const Collective& collective, std::span<const void* const> inputs, int64_t first,
         int64_t count, void* output) {
  const Divisor divisor(collective.mean, static_cast<int>(inputs.size()));
  SumVectorized(collective.dtype, inputs, first, count, divisor, output);
}

}  // namespace jaxreduce::cpu
