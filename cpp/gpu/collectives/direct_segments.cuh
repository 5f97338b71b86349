// A combined call on the direct protocol. A tile is cut into pieces that each lie within one array.
#pragma once

#include "gpu/collectives/direct.cuh"
#include "gpu/collectives/segments.cuh"

namespace jaxreduce::gpu {

// As LentVectors, for `bytes` at any address.
struct LentBytes {
  static constexpr int kDepth = 1;

  __device__ __noinline__ Vector Load(int p, uint32_t i) const {
    const int64_t at = int64_t{i} * kVectorBytes;
    return LoadBytes(place.buffers[p].input + place.input_offset + at, bytes - at);
  }

  __device__ __noinline__ void Store(int p, uint32_t i, Vector value) const {
    const int64_t at = int64_t{i} * kVectorBytes;
    StoreBytes(place.buffers[p].output + place.output_offset + at, bytes - at, value);
  }

  LentVectors place;
  int64_t bytes;
};

template <Operation kOperation, class Format, int kRanks, class Protocol>
__device__ void MovePieces(const CombinedParams& params, const Protocol& protocol,
                           const Tile& tile) {
  const int rank = params.common.comm.rank;
  // Each piece begins with another warp, so the loads of small arrays overlap.
  uint32_t first = threadIdx.x;
  for (int64_t at = tile.begin(), end = at + tile.size(); at < end;) {
    const Place place = Locate(params, rank, at);
    const int64_t next = min(end, place.segment->end);
    const int64_t bytes = max(min(place.rest, (next - at) * kVectorBytes), int64_t{0});
    const int64_t chunk = rank * place.stride, in_chunk = place.offset - chunk;
    const Loan* buffers = protocol.Of(place.segment - params.segments);
    const uint32_t whole = chunk % kVectorBytes == 0 ? bytes / kVectorBytes : 0;
    MoveDirectly<kOperation, Format, kRanks>(
        params.common, Lent<kOperation>(buffers, chunk, in_chunk), {whole, first});
    if (const int64_t moved = int64_t{whole} * kVectorBytes; moved < bytes) {
      const LentBytes rest{Lent<kOperation>(buffers, chunk, in_chunk + moved), bytes - moved};
      MoveDirectly<kOperation, Format, kRanks>(params.common, rest,
                                               (rest.bytes + kVectorBytes - 1) / kVectorBytes);
    }
    first = (first < kWarp ? first + blockDim.x : first) - kWarp;
    at = next;
  }
}

template <Operation kOperation, class Format, int kRanks, class PoisonOutput>
__device__ bool TrySegmentsDirectly(const CombinedParams& params, PoisonOutput poison) {
  auto ours = [&](int array) {
    return Loan{params.segments[array].input, params.segments[array].output};
  };
  auto work = [&](const auto& protocol) {
    for (Tile tile(params.common); tile; ++tile) {
      MovePieces<kOperation, Format, kRanks>(params, protocol, tile);
    }
    return true;
  };
  return TryDirectly<kOperation, kRanks, kArraysPerLaunch>(params.common, params.count, ours, work,
                                                           poison);
}

}  // namespace jaxreduce::gpu
