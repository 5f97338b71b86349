// The collectives on the direct protocol. A rank handles only its own chunk: it reads that from
// every rank's input, and writes the result to every rank's output. So each byte is read once and
// written once, and a two-shot all-reduce can be in place.
//
// Only the ranks' kernels together can tell whether all buffers can be lent. So each kernel here
// can also stage its call, although more slowly than a kernel that was planned for that.
#pragma once

#include "gpu/collectives/two_shot.cuh"
#include "gpu/protocol/direct.cuh"

namespace jaxreduce::gpu {

// The same place in the buffers that a rank reads and writes. It lies `in_chunk` bytes into a
// chunk, which starts `chunk` bytes into the whole array.
template <Operation kOperation, int kRanks>
struct Lent {
  static constexpr int kSources = kOperation == Operation::kAllGather ? 1 : kRanks;
  static constexpr int kTargets = kOperation == Operation::kReduceScatter ? 1 : kRanks;

  __device__ Lent(const PeerBuffers* peers, int rank, int64_t chunk, int64_t in_chunk) {
    JR_UNROLL for (int p = 0; p < kSources; ++p) {
      sources[p] =
          kSources == 1 ? peers[rank].input + in_chunk : peers[p].input + (chunk + in_chunk);
    }
    JR_UNROLL for (int p = 0; p < kTargets; ++p) {
      targets[p] =
          kTargets == 1 ? peers[rank].output + in_chunk : peers[p].output + (chunk + in_chunk);
    }
  }

  const std::byte* sources[kSources];
  std::byte* targets[kTargets];
};

// A thread's part of `size` units, which go to the threads round-robin.
struct Units {
  __device__ Units(uint32_t size, uint32_t first = threadIdx.x, uint32_t stride = blockDim.x)
      : size(size), first(first), stride(stride) {}

  uint32_t size, first, stride;
};

struct WholeVectors {
  static constexpr int kDepth = kDirectDepth;

  __device__ Vector Load(const std::byte* source, int64_t i) const {
    return LoadOperand(source, i);
  }
  __device__ void Store(std::byte* target, int64_t i, Vector value) const {
    StoreOperand(target, i, value);
  }
};

// The two ways to reach the units of one array from `begin` on. This one adds to the addresses.
struct InOnePiece : WholeVectors {
  static constexpr bool kHasGaps = false;
  static constexpr int kStoredVectors = 1;

  __device__ InOnePiece(const KernelParams&, int64_t /*begin*/) {}
};

template <class Wire>
struct InRuns {
  static constexpr bool kHasGaps = true;
  static constexpr int kStoredVectors = Wire::kStoredVectors, kDepth = kDirectDepth;

  __device__ Vector Load(const std::byte* source, int64_t i) const {
    return Wire::Encode(Wire::Load(source, params.input_runs(begin + i)));
  }
  __device__ void Store(std::byte* target, int64_t i, Vector value) const {
    Wire::Store(target, params.output_runs(begin + i), kWarp, value);
  }

  const KernelParams& params;
  int64_t begin;
};

template <class Format, Operation kOperation, int kRanks, class Access, class Hooks = NoHooks>
__device__ void MoveDirectly(const KernelParams& params, const Lent<kOperation, kRanks>& lent,
                             Access access, Units units, const Hooks& hooks = {}) {
  constexpr int kSources = Lent<kOperation, kRanks>::kSources,
                kTargets = Lent<kOperation, kRanks>::kTargets;
  constexpr int kUnits = Access::kDepth > kSources ? Access::kDepth / kSources : 1;
  const int ranks = params.comm.ranks;
  Jitter();
  _Pragma("unroll 1") for (uint32_t first = units.first; first < units.size;
                           first += kUnits * units.stride) {
    Vector loaded[kUnits][kSources];
    JR_UNROLL for (int u = 0; u < kUnits; ++u) {
      const int64_t i = int64_t{first} + u * units.stride;
      if (kSources > 1 && i < units.size) hooks.AwaitSending(i);
      JR_UNROLL for (int p = 0; p < kSources; ++p) {
        if (i < units.size && InGroup<kRanks>(p, ranks)) {
          loaded[u][p] = access.Load(lent.sources[p], i);
        }
      }
    }
    JR_UNROLL for (int u = 0; u < kUnits; ++u) {
      const int64_t i = int64_t{first} + u * units.stride;
      if (i >= units.size) break;
      if (kSources == 1) hooks.AwaitSending(i);
      const Vector value =
          kSources == 1 ? loaded[u][0] : SumInOrder<Format>(loaded[u], ranks, params.reduction);
      JR_UNROLL for (int p = 0; p < kTargets; ++p) {
        if (InGroup<kRanks>(p, ranks)) access.Store(lent.targets[p], i, value);
      }
    }
  }
}

template <Operation kOperation>
inline constexpr bool kWritesToPeers = kOperation != Operation::kReduceScatter;

// For a call with one array. A thread group has `threads` threads, or enough for a whole tile.
template <Operation kOperation, class Format, int kRanks, class Access, class Hooks>
__device__ bool TryArrayDirectly(const KernelParams& params, Hooks& hooks, uint32_t threads) {
  const int rank = params.comm.rank;
  const int64_t start = params.starts[rank];
  // Where chunks overlap, the lower rank sums.
  constexpr bool kMayOverlap = kOperation == Operation::kAllReduce && !Access::kHasGaps;
  const int64_t taken = kMayOverlap ? rank * params.length - start : 0;
  auto ours = [&](int, int) {
    return PeerBuffers{static_cast<const std::byte*>(params.input),
                       static_cast<std::byte*>(params.output)};
  };
  auto work = [&](auto& protocol) {
    for (Tile tile(params); tile; ++tile) {
      const int64_t begin = max(tile.begin(), taken), end = tile.begin() + tile.size();
      if (kMayOverlap && begin >= end) continue;
      // A round tells the peers that the GEMM has written this tile, or may read it.
      hooks.Before(tile);
      if (hooks.Follows() && !protocol.Exchange()) return false;
      hooks.BeginPass();
      const Lent<kOperation, kRanks> lent(protocol.Of(0), rank, start * kVectorBytes,
                                          Access::kHasGaps ? 0 : begin * kVectorBytes);
      MoveDirectly<Format>(params, lent, Access{params, begin},
                           Units(end - begin, threadIdx.x, threads), hooks);
      if (hooks.Feeds() && !protocol.Exchange()) return false;
      hooks.After();
    }
    return true;
  };
  auto poison = [&] {
    Poison(params, kOperation == Operation::kReduceScatter ? 1 : params.comm.ranks,
           Access::kStoredVectors);
  };
  return TryDirectly<kWritesToPeers<kOperation>, kRanks, 1>(params.comm, params.lends, 1, ours,
                                                            work, poison);
}

// Hooks that prefetch a gather's operand. The first tile arrives during the announcements, and each
// further one while the last is stored. A pair's blocks are too busy for that, and take more at the
// start instead.
template <int kRanks>
class ReadAhead : public NoHooks {
 public:
  __device__ explicit ReadAhead(const KernelParams& params) : params_(params) {
    if (!IsReader()) return;
    Tile tile(params);
    for (int left = kRanks == 2 ? 4 : 1; left > 0; --left, ++tile) Fetch(tile);
  }

  __device__ void Before(Tile tile) const {
    ++tile;
    if (kRanks > 2 && IsReader()) Fetch(tile);
  }

 private:
  __device__ static bool IsReader() { return threadIdx.x == kWarp; }  // the first warp announces

  __device__ void Fetch(const Tile& tile) const {
    if (tile)
      PrefetchVectors(static_cast<const Vector*>(params_.input) + tile.begin(), tile.size());
  }

  const KernelParams& params_;
};

// A call beside a GEMM, or one that has to be staged after all. Inlined, it would slow the others.
template <Operation kOperation, class Format, int kRanks>
__device__ __noinline__ void OverlapOrStage(const KernelParams& params) {
  OverlapHooks<kOperation> hooks(params);
  const bool overlaps = hooks.Feeds() || hooks.Follows();
  using Access = InRuns<Plain<Format>>;
  if (!overlaps ||
      !TryArrayDirectly<kOperation, Format, kRanks, Access>(params, hooks, blockDim.x)) {
    Stage<kOperation, Plain<Format>, kRanks>(params, hooks);
  }
  hooks.End();
}

// One-shot is a reduce-scatter in which every chunk is the whole.
template <Operation kOperation, class Format, int kRanks>
__global__ void __launch_bounds__(kDirectThreads, 1)
    Direct(const __grid_constant__ KernelParams params) {
  const auto hooks = [&] {
    if constexpr (kOperation == Operation::kAllGather) {
      return ReadAhead<kRanks>(params);
    } else {
      return NoHooks{};
    }
  }();
  if (!TryArrayDirectly<kOperation, Format, kRanks, InOnePiece>(params, hooks, kDirectThreads))
      [[unlikely]] {
    OverlapOrStage<kOperation, Format, kRanks>(params);
  }
}

// A kernel of its own, because a test for the GEMM at the start would delay every other call.
template <Operation kOperation, class Format, int kRanks>
__global__ void __launch_bounds__(kDirectThreads, 1)
    OverlappedDirect(const __grid_constant__ KernelParams params) {
  OverlapOrStage<kOperation, Format, kRanks>(params);
}

}  // namespace jaxreduce::gpu
