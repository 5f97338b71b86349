// A low-latency all-reduce that leaves each block with whole rows, so a norm needs no other block.
#pragma once

#include "gpu/protocol/low_latency.cuh"
#include "gpu/protocol/vector.cuh"

namespace jaxreduce::gpu {

// From `size` vectors of `input` to `sums` in shared memory, which may be the same. `add` takes a
// vector of each rank. It ends with a barrier. If a peer has failed, the sums are NaN.
template <int kRanks, class Add>
__device__ void SumRows(LowLatencyProtocol<kRanks>& protocol, int ranks, bool two_shot, int size,
                        const Vector* input, Vector* sums, Add add) {
  const int chunk = two_shot ? (size + ranks - 1) / ranks : size;
  const bool active = static_cast<int>(threadIdx.x) < chunk;
  // In one-shot, every rank's chunk is the whole.
  auto at = [&](int p) -> int { return (two_shot ? p * chunk : 0) + threadIdx.x; };
  auto exists = [&](int p) { return active && InGroup<kRanks>(p, ranks) && at(p) < size; };

  Vector vectors[kRanks] = {};
  JR_UNROLL for (int p = 0; p < kRanks; ++p) {
    if (exists(p)) vectors[p] = input[at(p)];
  }
  if (protocol.Open() && active) {
    protocol.Exchange(0, vectors);
    const Vector sum = add(vectors);
    if (two_shot) {
      JR_UNROLL for (Vector& vector : vectors) vector = sum;
      protocol.Exchange(1, vectors);
      JR_UNROLL for (int p = 0; p < kRanks; ++p) {
        if (exists(p)) sums[at(p)] = vectors[p];
      }
    } else {
      sums[threadIdx.x] = sum;
    }
  }
  if (protocol.Close()) [[likely]]
    return;
  for (int i = threadIdx.x; i < size; i += blockDim.x) sums[i] = {~0u, ~0u, ~0u, ~0u};
  __syncthreads();
}

}  // namespace jaxreduce::gpu
