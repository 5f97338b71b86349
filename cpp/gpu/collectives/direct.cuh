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

// Whole vectors at the same place in every rank's buffers. The offsets count bytes.
struct LentVectors {
  static constexpr int kDepth = kDirectDepth;

  __device__ Vector Load(int p, uint32_t i) const {
    return LoadOperand(buffers[p].input + input_offset, i);
  }

  __device__ void Store(int p, uint32_t i, Vector value) const {
    StoreOperand(buffers[p].output + output_offset, i, value);
  }

  const Loan* buffers;
  int64_t input_offset, output_offset;
};

// The part of a call that lies `in_chunk` bytes into a chunk, which starts `chunk` bytes into the
// whole array.
template <Operation kOperation>
__device__ LentVectors Lent(const Loan* buffers, int64_t chunk, int64_t in_chunk) {
  return {buffers, (kOperation == Operation::kAllGather ? 0 : chunk) + in_chunk,
          (kOperation == Operation::kReduceScatter ? 0 : chunk) + in_chunk};
}

template <Operation kOperation, class Format, int kRanks, class Operands, class Hooks = NoHooks>
__device__ void MoveDirectly(const KernelParams& params, const Operands& operands, Units units,
                             const Hooks& hooks = {}) {
  const int rank = params.comm.rank, ranks = params.comm.ranks;
  auto store = [&](uint32_t i, Vector value) {
    if constexpr (kOperation == Operation::kReduceScatter) {
      operands.Store(rank, i, value);
    } else {
      JR_UNROLL for (int p = 0; p < kRanks; ++p) {
        if (InGroup<kRanks>(p, ranks)) operands.Store(p, i, value);
      }
    }
  };
  Jitter();
  if constexpr (kOperation == Operation::kAllGather) {
    SweepOne<Operands::kDepth>(
        units, [&](uint32_t i) { return operands.Load(rank, i); },
        [&](uint32_t i, Vector value) {
          hooks.AwaitSending(i);
          store(i, value);
        });
  } else {
    VectorSum<Format> sum;
    Sweep<kRanks, Operands::kDepth>(
        units, ranks, [](int) { return true; },
        [&](uint32_t i, int p) {
          hooks.AwaitSending(i);
          return operands.Load(p, i);
        },
        [&](uint32_t, int, Vector value) { sum.Add(value); },
        [&](uint32_t i) { store(i, sum.Take(params.divisor)); });
  }
}

// False if the call is left to the Simple protocol, which then happens on every rank. Otherwise it
// has called work(protocol), which says whether it succeeded, and after any failure poison().
template <Operation kOperation, int kRanks, int kMaxArrays, class Ours, class Work,
          class PoisonOutput>
__device__ bool TryDirectly(const KernelParams& params, int arrays, Ours ours, Work work,
                            PoisonOutput poison) {
  DirectProtocol<kRanks, kMaxArrays> protocol(params.comm);
  bool ok = protocol.Open();
  if (ok) {
    ok = protocol.Announce(arrays, params.lends, ours);
    if (ok && !protocol.AllLend()) [[unlikely]] {
      protocol.Close();
      return false;
    }
    constexpr bool kWritesToPeers = kOperation != Operation::kReduceScatter;
    ok = protocol.Leave(ok && work(protocol), kWritesToPeers ? kRelease : kAfterFinishedAccesses);
  }
  ok ? protocol.Close() : poison();
  return true;
}

// For a call with one array. One-shot is a reduce-scatter in which every chunk is the whole.
template <Operation kOperation, class Format, int kRanks>
__global__ void __launch_bounds__(kDirectThreads, 1)
    Direct(const __grid_constant__ KernelParams params) {
  OverlapHooks<kOperation> hooks(params);
  auto ours = [&](int) {
    return Loan{static_cast<const std::byte*>(params.input),
                static_cast<std::byte*>(params.output)};
  };
  auto work = [&](auto& protocol) {
    const int rank = params.comm.rank;
    const int64_t start = params.starts[rank];
    // Where chunks overlap, the lower rank sums.
    const int64_t taken = kOperation == Operation::kAllReduce ? rank * params.length - start : 0;
    for (Tile tile(params); tile; ++tile) {
      const int64_t begin = max(tile.begin(), taken), end = tile.begin() + tile.size();
      if (begin >= end) continue;
      // A round tells the peers that the GEMM has written this tile, or may read it.
      hooks.Before(tile);
      if (hooks.Follows() && !protocol.Exchange()) return false;
      hooks.BeginPass();
      MoveDirectly<kOperation, Format, kRanks>(
          params, Lent<kOperation>(protocol.Of(0), start * kVectorBytes, begin * kVectorBytes),
          end - begin, hooks);
      if (hooks.Feeds() && !protocol.Exchange()) return false;
      hooks.After();
    }
    return true;
  };
  auto poison = [&] {
    Poison(params, kOperation == Operation::kReduceScatter ? 1 : params.comm.ranks);
  };
  if (!TryDirectly<kOperation, kRanks, 1>(params, 1, ours, work, poison)) [[unlikely]] {
    Stage<kOperation, Plain<Format>, kRanks>(params, hooks);
  }
  hooks.End();
}

}  // namespace jaxreduce::gpu
