#include "gpu/collectives/kernels.h"
#include "gpu/collectives/low_latency.cuh"
#include "gpu/collectives/one_shot.cuh"
#include "gpu/collectives/two_shot.cuh"

namespace jaxreduce::gpu {
namespace {

template <class Format, int kRanks>
CollectiveKernel PlainAllReduce(const KernelKey& key) {
  using enum Operation;
  const bool one_shot = key.algorithm == Algorithm::kOneShot;
  switch (key.protocol) {
    case Protocol::kLowLatency:
      if (one_shot) return &kKernel<LowLatency<kAllReduce, Format, kRanks, Algorithm::kOneShot>>;
      if constexpr (std::is_same_v<Format, Words>) {
        return nullptr;  // it needs both of the protocol's stages for one shot
      } else {
        return &kKernel<LowLatency<kAllReduce, Format, kRanks>>;
      }
    case Protocol::kSimple:
      return one_shot ? &kKernel<SimpleOneShot<Format, kRanks>>
                      : &kKernel<LeanTwoShot<kAllReduce, Format, kRanks>>;
    case Protocol::kDirect:
      return FindDirectKernel(one_shot ? kReduceScatter : kAllReduce, key);
  }
  ThrowUnsupported("protocol", key.protocol);
}

// These kernels are long, and take a few ranks at a time whatever their number. Where that is
// more than two, a pair gets a kernel of its own.
template <class Wire>
CollectiveKernel CompressedAllReduce(const KernelKey& key) {
  // The low-latency protocol reserves a bit pattern, which codes cannot spare.
  if (key.protocol != Protocol::kSimple || key.algorithm != Algorithm::kTwoShot) return nullptr;
  if constexpr (Wire::kPacketDepth > 2) {
    if (key.ranks == 2) return &kKernel<SimpleTwoShot<Operation::kAllReduce, Wire, 2>>;
  }
  return &kKernel<SimpleTwoShot<Operation::kAllReduce, Wire, kMaxRanks>>;
}

}  // namespace

template <>
CollectiveKernel FindKernel<Operation::kAllReduce>(const KernelKey& key) {
  const Collective& c = key.collective;
  if (c.compression == Compression::kNone) {
    return WithPlainSum(c, key.ranks, [&]<class Format, class Ranks>(Format, Ranks) {
      return PlainAllReduce<Format, Ranks::value>(key);
    });
  }
  return WithCodedWire(c.dtype, c.compression,
                       [&]<class Wire>(Wire) { return CompressedAllReduce<Wire>(key); });
}

}  // namespace jaxreduce::gpu
