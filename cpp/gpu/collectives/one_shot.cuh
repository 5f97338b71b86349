// One-shot all-reduce: every rank sends its whole input to every peer, and sums all of them.
// It takes one trip over the interconnect. Each of W ranks sends W - 1 times its input.
#pragma once

#include "gpu/collectives/tiles.cuh"
#include "gpu/protocol/simple.cuh"
#include "gpu/protocol/vector.cuh"

namespace jaxreduce::gpu {

template <class Format, int kRanks>
__device__ bool SumTiles(const KernelParams& params, SimpleProtocol& protocol) {
  const int rank = params.comm.rank, ranks = params.comm.ranks;
  for (Tile tile(params); tile; ++tile) {
    const Vector* mine = static_cast<const Vector*>(params.input) + tile.begin();
    SweepOne<4>(
        tile.size(), [&](uint32_t i) { return LoadSlot(mine, i); },
        [&](uint32_t i, Vector vector) {
          JR_UNROLL for (int p = 0; p < kRanks; ++p) {
            if (protocol.NeedsCopy(p)) StoreSlot(protocol.To(p), i, vector);
          }
        });
    if (!protocol.Exchange()) return false;
    VectorSum<Format> sum(params.reduction);
    Sweep<kRanks, 8>(
        tile.size(), ranks, [](int) { return true; },
        [&](uint32_t i, int p) {
          return LoadSlot(p == rank ? static_cast<const void*>(mine) : protocol.Shared(p), i);
        },
        [&](uint32_t, int, Vector vector) { sum.Add(vector); },
        [&](uint32_t i) { StoreOperand(params.output, tile.begin() + i, sum.Take()); });
  }
  return true;
}

template <class Format, int kRanks>
__global__ void __launch_bounds__(kMaxThreads, 1)
    SimpleOneShot(const __grid_constant__ KernelParams params) {
  SimpleProtocol protocol(params.comm, params.tile * kVectorBytes);
  if (protocol.Open() && SumTiles<Format, kRanks>(params, protocol)) {
    protocol.Close();
  } else {
    Poison(params, 1);
  }
}

}  // namespace jaxreduce::gpu
