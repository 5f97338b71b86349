// How thread groups walk over a chunk, and threads over a tile.
#pragma once

#include "gpu/collectives/params.h"
#include "gpu/protocol/vector.cuh"
#include "platform/intrinsics.cuh"

namespace jaxreduce::gpu {

// The tiles of a chunk go to the thread groups round-robin.
class Tile {
 public:
  __device__ explicit Tile(const KernelParams& params)
      : params_(params), begin_(int64_t{threadIdx.y * gridDim.x + blockIdx.x} * params.tile) {}

  __device__ explicit operator bool() const { return begin_ < params_.length; }
  __device__ void operator++() { begin_ += gridDim.x * blockDim.y * params_.tile; }

  __device__ int64_t begin() const { return begin_; }
  __device__ uint32_t size() const { return min(params_.length - begin_, int64_t{params_.tile}); }

 private:
  const KernelParams& params_;
  int64_t begin_;
};

// For each unit i of a tile that is this thread's: use(i, p, load(i, p)) for every rank p that is
// `wanted`, in order, and then finish(i). Loads are issued kDepth at a time, before the first of
// them is used, which is what hides their latency.
template <int kRanks, int kDepth, class Wanted, class Load, class Use, class Finish>
__device__ void Sweep(uint32_t size, int ranks, Wanted wanted, Load load, Use use, Finish finish) {
  constexpr int kRanksAtOnce = kRanks < kDepth ? kRanks : kDepth;
  constexpr int kUnitsAtOnce = kDepth / kRanksAtOnce;
  auto takes = [&](int p) { return (kRanks <= 2 || p < ranks) && wanted(p); };
  for (uint32_t first = threadIdx.x; first < size; first += kUnitsAtOnce * blockDim.x) {
    _Pragma("unroll 1") for (int base = 0; base < (kRanksAtOnce < kRanks ? ranks : 1);
                             base += kRanksAtOnce) {
      decltype(load(0u, 0)) loaded[kUnitsAtOnce][kRanksAtOnce] = {};
      JR_UNROLL for (int u = 0; u < kUnitsAtOnce; ++u) {
        const uint32_t i = first + u * blockDim.x;
        JR_UNROLL for (int r = 0; r < kRanksAtOnce; ++r) {
          if (i < size && takes(base + r)) loaded[u][r] = load(i, base + r);
        }
      }
      JR_UNROLL for (int u = 0; u < kUnitsAtOnce; ++u) {
        const uint32_t i = first + u * blockDim.x;
        if (i >= size) break;
        JR_UNROLL for (int r = 0; r < kRanksAtOnce; ++r) {
          if (takes(base + r)) use(i, base + r, loaded[u][r]);
        }
        if constexpr (kRanksAtOnce == kRanks) finish(i);
      }
    }
    if constexpr (kRanksAtOnce < kRanks) finish(first);
  }
}

template <int kRanks, int kDepth, class Wanted, class Load, class Use>
__device__ void Sweep(uint32_t size, int ranks, Wanted wanted, Load load, Use use) {
  Sweep<kRanks, kDepth>(size, ranks, wanted, load, use, [](uint32_t) {});
}

// The same for the units of one chunk: use(i, load(i)).
template <int kDepth, class Load, class Use>
__device__ void SweepOne(uint32_t size, Load load, Use use) {
  Sweep<1, kDepth>(
      size, 1, [](int) { return true; }, [&](uint32_t i, int) { return load(i); },
      [&](uint32_t i, int, const auto& loaded) { use(i, loaded); });
}

// Fills this thread group's share of the first `chunks` chunks of the output with NaN. Where the
// type has no NaN, any value would look like a result, so it traps instead.
inline __device__ __noinline__ void Poison(const KernelParams& params, int chunks,
                                           int unit_vectors = 1) {
  if (!params.has_nan) Trap();
  for (Tile tile(params); tile; ++tile) {
    for (int p = 0; p < chunks; ++p) {
      for (uint32_t i = threadIdx.x; i < tile.size() * unit_vectors; i += blockDim.x) {
        const int64_t unit = params.starts[p] + params.output_runs(tile.begin() + i / unit_vectors);
        StoreOperand(params.output, unit * unit_vectors + i % unit_vectors, {~0u, ~0u, ~0u, ~0u});
      }
    }
  }
}

}  // namespace jaxreduce::gpu
