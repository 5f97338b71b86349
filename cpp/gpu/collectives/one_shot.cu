// One-shot all-reduce: every rank sends its whole input to every peer, and sums all of them.
// One trip over the link, for W - 1 times the input in traffic.
#include "gpu/collectives/kernels.h"
#include "gpu/collectives/tiles.cuh"
#include "gpu/protocol/low_latency.cuh"
#include "gpu/protocol/simple.cuh"
#include "gpu/protocol/vector.cuh"

namespace jaxreduce::gpu {
namespace {

template <class Format, int kRanks>
__global__ void __launch_bounds__(EagerLink<kRanks>::kThreads, 1)
    EagerOneShot(const __grid_constant__ Call call) {
  EagerLink<kRanks> link(call.endpoint);
  const uint32_t i = blockIdx.x * call.tile + threadIdx.x;
  const bool active = threadIdx.x < call.tile && i < call.length;
  const Vector mine = active ? static_cast<const Vector*>(call.input)[i] : Vector{};
  if (link.Open() && active) {
    Vector vectors[kRanks];
    JR_UNROLL for (Vector& vector : vectors) vector = mine;
    link.Exchange(0, vectors);
    static_cast<Vector*>(call.output)[i] =
        SumInOrder<Format>(vectors, call.endpoint.ranks, call.divisor);
  }
  if (!link.Close()) [[unlikely]]
    Poison(call, 1);
}

template <class Format, int kRanks>
__device__ bool StreamTiles(const Call& call, StreamLink& link) {
  const int rank = call.endpoint.rank, ranks = call.endpoint.ranks;
  for (Tile tile(call); tile; ++tile) {
    const Vector* mine = static_cast<const Vector*>(call.input) + tile.begin();
    SweepOne<4>(
        tile.size(), [&](uint32_t i) { return LoadSlot(mine, i); },
        [&](uint32_t i, Vector vector) {
          JR_UNROLL for (int p = 0; p < kRanks; ++p) {
            if (InGroup<kRanks>(p, ranks) && p != rank) StoreSlot(link.To(p), i, vector);
          }
        });
    if (!link.Exchange()) return false;
    VectorSum<Format> sum;
    Sweep<kRanks, 8>(
        tile.size(), ranks, [](int) { return true; },
        [&](uint32_t i, int p) {
          return LoadSlot(p == rank ? static_cast<const void*>(mine) : link.From(p), i);
        },
        [&](uint32_t, int, Vector vector) { sum.Add(vector); },
        [&](uint32_t i) { StoreOperand(call.output, tile.begin() + i, sum.Take(call.divisor)); });
    if (call.discards) link.Discard();
  }
  return true;
}

template <class Format, int kRanks>
__global__ void __launch_bounds__(kMaxThreads, 1) StreamOneShot(const __grid_constant__ Call call) {
  StreamLink link(call.endpoint, call.tile * kVectorBytes);
  if (link.Open() && StreamTiles<Format, kRanks>(call, link)) {
    link.Close();
  } else {
    Poison(call, 1);
  }
}

}  // namespace

Kernel OneShotKernel(Protocol protocol, Dtype dtype, int ranks) {
  return Specialize(dtype, ranks, [&]<class Format, class Ranks>(Format, Ranks) -> Kernel {
    return protocol == Protocol::kEager ? EagerOneShot<Format, Ranks::value>
                                        : StreamOneShot<Format, Ranks::value>;
  });
}

}  // namespace jaxreduce::gpu
