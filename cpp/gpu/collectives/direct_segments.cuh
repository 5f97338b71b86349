// A combined call on the direct protocol. A tile is cut into pieces that each lie within one array.
#pragma once

#include "gpu/collectives/direct.cuh"
#include "gpu/collectives/staged_segments.cuh"

namespace jaxreduce::gpu {

// As WholeVectors, for `bytes` at any address.
struct AnyBytes {
  static constexpr int kDepth = 1;

  __device__ Vector Load(const std::byte* source, int64_t i) const {
    return LoadPart(source + i * kVectorBytes, bytes - i * kVectorBytes);
  }

  __device__ void Store(std::byte* target, int64_t i, Vector value) const {
    StorePart(target + i * kVectorBytes, bytes - i * kVectorBytes, value);
  }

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
    const PeerBuffers* peers = protocol.Of(place.segment - params.segments);
    const uint32_t whole = chunk % kVectorBytes == 0 ? bytes / kVectorBytes : 0;
    MoveDirectly<Format>(params.common, Lent<kOperation, kRanks>(peers, rank, chunk, in_chunk),
                         WholeVectors{}, Units(whole, first));
    if (const int64_t moved = int64_t{whole} * kVectorBytes; moved < bytes) {
      MoveDirectly<Format>(
          params.common, Lent<kOperation, kRanks>(peers, rank, chunk, in_chunk + moved),
          AnyBytes{bytes - moved}, Units((bytes - moved + kVectorBytes - 1) / kVectorBytes));
    }
    first = (first < kWarp ? first + blockDim.x : first) - kWarp;
    at = next;
  }
}

template <Operation kOperation, class Format, int kRanks>
__device__ __noinline__ void StageAfterAll(const CombinedParams& params) {
  StageSegments<kOperation, Plain<Format>, kRanks>(params, [&](const Tile& tile, auto run) {
    return run(TileAnywhere<Plain<Format>>(params, tile));
  });
}

template <Operation kOperation, class Format, int kRanks>
__global__ void __launch_bounds__(kDirectThreads, 1)
    CombinedDirect(const __grid_constant__ CombinedParams params) {
  auto ours = [&](int array, int) {
    return PeerBuffers{params.segments[array].input, params.segments[array].output};
  };
  auto work = [&](const auto& protocol) {
    for (Tile tile(params.common); tile; ++tile) {
      MovePieces<kOperation, Format, kRanks>(params, protocol, tile);
    }
    return true;
  };
  auto poison = [&] { PoisonSegments(params, OutputChunks<kOperation>(params), 1); };
  if (!TryDirectly<kWritesToPeers<kOperation>, kRanks, kArraysPerLaunch>(
          params.common.comm, params.common.lends, params.count, ours, work, poison)) [[unlikely]] {
    StageAfterAll<kOperation, Format, kRanks>(params);
  }
}

}  // namespace jaxreduce::gpu
