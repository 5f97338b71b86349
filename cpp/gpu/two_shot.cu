// Two-shot all-reduce: each rank sums one piece of the inputs, then sends that sum to its peers.
// Two trips over the link, for 2 (W - 1) / W times the input in traffic.
#include "gpu/eager_link.cuh"
#include "gpu/kernels.h"
#include "gpu/stream_link.cuh"
#include "gpu/tiles.cuh"
#include "gpu/vector.cuh"

namespace jaxreduce::gpu {
namespace {

template <class Format, int kRanks>
__global__ void __launch_bounds__(EagerLink<kRanks>::kThreads, 1)
    EagerTwoShot(const __grid_constant__ Call call) {
  EagerLink<kRanks> link(call.endpoint);
  const int ranks = call.endpoint.ranks;
  const uint32_t i = blockIdx.x * call.tile + threadIdx.x;
  const bool active = threadIdx.x < call.tile && i < call.length;
  Vector vectors[kRanks] = {};
  JR_UNROLL for (int p = 0; p < kRanks; ++p) {
    if (active && InGroup<kRanks>(p, ranks))
      vectors[p] = static_cast<const Vector*>(call.input)[call.starts[p] + i];
  }
  if (link.Open() && active) {
    link.Exchange(0, vectors);
    const Vector sum = SumInOrder<Format>(vectors, ranks, call.divisor);
    JR_UNROLL for (Vector& vector : vectors) vector = sum;
    link.Exchange(1, vectors);
    JR_UNROLL for (int p = 0; p < kRanks; ++p) {
      if (InGroup<kRanks>(p, ranks))
        static_cast<Vector*>(call.output)[call.starts[p] + i] = vectors[p];
    }
  }
  if (!link.Close()) [[unlikely]]
    Poison(call, ranks);
}

template <class Format, int kRanks>
__device__ bool StreamTiles(const Call& call, StreamLink& link) {
  const int rank = call.endpoint.rank, ranks = call.endpoint.ranks;
  auto is_peer = [&](int p) { return InGroup<kRanks>(p, ranks) && p != rank; };
  for (Tile tile(call); tile; ++tile) {
    auto start = [&](int p) { return call.starts[p] + tile.begin(); };
    Sweep<kRanks, 8>(
        tile.size(), is_peer,
        [&](uint32_t i, int p) { return LoadOperand(call.input, start(p) + i); },
        [&](uint32_t i, int p, Vector vector) { StoreSlot(link.To(p), i, vector); });
    if (!link.Exchange()) return false;

    VectorSum<Format> sum;
    const void* mine = static_cast<const Vector*>(call.input) + start(rank);
    Sweep<kRanks, 8>(
        tile.size(), [&](int p) { return InGroup<kRanks>(p, ranks); },
        [&](uint32_t i, int p) { return LoadSlot(p == rank ? mine : link.From(p), i); },
        [&](uint32_t, int, Vector vector) { sum.Add(vector); },
        [&](uint32_t i) {
          const Vector result = sum.Take(call.divisor);
          JR_UNROLL for (int p = 0; p < kRanks; ++p) {
            if (is_peer(p)) StoreSlot(link.To(p), i, result);
          }
          StoreOperand(call.output, start(rank) + i, result);
        });
    if (!link.Exchange()) return false;

    Sweep<kRanks, 8>(
        tile.size(), is_peer, [&](uint32_t i, int p) { return LoadSlot(link.From(p), i); },
        [&](uint32_t i, int p, Vector vector) { StoreOperand(call.output, start(p) + i, vector); });
  }
  return true;
}

template <class Format, int kRanks>
__global__ void __launch_bounds__(kMaxThreads, 1) StreamTwoShot(const __grid_constant__ Call call) {
  StreamLink link(call.endpoint, call.tile * kVectorBytes);
  if (link.Open() && StreamTiles<Format, kRanks>(call, link)) {
    link.Close();
  } else {
    Poison(call, call.endpoint.ranks);
  }
}

}  // namespace

Kernel TwoShotKernel(Protocol protocol, Dtype dtype, int ranks) {
  return Specialize(dtype, ranks, [&]<class Format, class Ranks>(Format, Ranks) -> Kernel {
    return protocol == Protocol::kEager ? EagerTwoShot<Format, Ranks::value>
                                        : StreamTwoShot<Format, Ranks::value>;
  });
}

}  // namespace jaxreduce::gpu
