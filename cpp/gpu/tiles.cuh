// How teams walk over a piece, and threads over a tile.
#pragma once

#include "gpu/call.h"
#include "gpu/signal.cuh"

namespace jaxreduce::gpu {

// The tiles of a piece go to the teams in turn.
class Tile {
 public:
  __device__ explicit Tile(const Call& call)
      : call_(call), begin_(int64_t{threadIdx.y * gridDim.x + blockIdx.x} * call.tile) {}

  __device__ explicit operator bool() const { return begin_ < call_.length; }
  __device__ void operator++() { begin_ += gridDim.x * blockDim.y * call_.tile; }

  __device__ int64_t begin() const { return begin_; }
  __device__ uint32_t size() const { return min(call_.length - begin_, int64_t{call_.tile}); }

 private:
  const Call& call_;
  int64_t begin_;
};

// For each unit i of a tile that is this thread's: use(i, p, load(i, p)) for every p < kRanks that
// is `wanted`, in order, and then finish(i). About kDepth loads are issued before the first use,
// which is what hides their latency.
template <int kRanks, int kDepth, class Wanted, class Load, class Use, class Finish>
__device__ void Sweep(uint32_t size, Wanted wanted, Load load, Use use, Finish finish) {
  constexpr int kUnits = kDepth / kRanks;
  for (uint32_t first = threadIdx.x; first < size; first += kUnits * blockDim.x) {
    decltype(load(0u, 0)) loaded[kUnits][kRanks] = {};
    JR_UNROLL for (int u = 0; u < kUnits; ++u) {
      const uint32_t i = first + u * blockDim.x;
      JR_UNROLL for (int p = 0; p < kRanks; ++p) {
        if (i < size && wanted(p)) loaded[u][p] = load(i, p);
      }
    }
    JR_UNROLL for (int u = 0; u < kUnits; ++u) {
      const uint32_t i = first + u * blockDim.x;
      if (i >= size) break;
      JR_UNROLL for (int p = 0; p < kRanks; ++p) {
        if (wanted(p)) use(i, p, loaded[u][p]);
      }
      finish(i);
    }
  }
}

template <int kRanks, int kDepth, class Wanted, class Load, class Use>
__device__ void Sweep(uint32_t size, Wanted wanted, Load load, Use use) {
  Sweep<kRanks, kDepth>(size, wanted, load, use, [](uint32_t) {});
}

// Fills this team's share of the first `pieces` pieces of the output with NaN.
inline __device__ __noinline__ void Poison(const Call& call, int pieces) {
  constexpr Vector kNaNs = {~0u, ~0u, ~0u, ~0u};
  for (Tile tile(call); tile; ++tile) {
    for (int p = 0; p < pieces; ++p) {
      Vector* output = static_cast<Vector*>(call.output) + call.starts[p] + tile.begin();
      for (uint32_t i = threadIdx.x; i < tile.size(); i += blockDim.x) output[i] = kNaNs;
    }
  }
}

}  // namespace jaxreduce::gpu
