#include "gpu/collectives/kernels.h"
#include "gpu/collectives/low_latency_two_shot.cuh"
#include "gpu/collectives/two_shot.cuh"

namespace jaxreduce::gpu {
namespace {

template <class Format, int kRanks>
CollectiveKernel PlainReduceScatter(const KernelKey& key) {
  switch (key.protocol) {
    case Protocol::kLowLatency:
      return &kKernel<LowLatencyTwoShot<Operation::kReduceScatter, Format, kRanks>>;
    case Protocol::kSimple:
      return &kKernel<SimpleTwoShot<Operation::kReduceScatter, Plain<Format>, kRanks>>;
    case Protocol::kDirect:
      return FindDirectKernel(Operation::kReduceScatter, key);
  }
  ThrowUnsupported("protocol", key.protocol);
}

template <class Wire>
CollectiveKernel CompressedReduceScatter(const KernelKey& key) {
  // The low-latency protocol reserves a bit pattern, which codes cannot spare.
  if (key.protocol != Protocol::kSimple) return nullptr;
  return &kKernel<SimpleTwoShot<Operation::kReduceScatter, Wire, kMaxRanks>>;
}

}  // namespace

template <>
CollectiveKernel FindKernel<Operation::kReduceScatter>(const KernelKey& key) {
  return WithFormatAndRanks(key.dtype, key.ranks, [&]<class Format, class Ranks>(Format, Ranks) {
    if (key.compression == Compression::kNone) return PlainReduceScatter<Format, Ranks::value>(key);
    return WithCodec(key.compression, [&]<class Codec>(Codec) {
      return CompressedReduceScatter<Quantized<Format, Codec>>(key);
    });
  });
}

}  // namespace jaxreduce::gpu
