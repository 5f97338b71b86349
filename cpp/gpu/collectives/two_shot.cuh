// Two-shot all-reduce on the Simple protocol. Each rank sums one chunk of the inputs, then sends
// that sum to its peers. It takes two trips over the interconnect, and each of W ranks sends
// 2 (W - 1) / W times its input. Reduce-scatter is the first shot, and all-gather is the second.
#pragma once

#include "gpu/collectives/coded_wire.cuh"
#include "gpu/collectives/kernels.h"
#include "gpu/collectives/overlap_hooks.cuh"
#include "gpu/collectives/tiles.cuh"
#include "gpu/protocol/simple.cuh"

namespace jaxreduce::gpu {

// One tile of every chunk of a call that has one array. segments.cuh has the other kinds.
// `p` is the index of a chunk in the buffer, and `i` that of a unit in the tile.
template <class Wire, bool kHasGaps>
class OneArray {
 public:
  using Unit = typename Wire::Unit;

  __device__ OneArray(const KernelParams& params, const Tile& tile)
      : params_(params), tile_(tile) {}

  __device__ auto Load(int p, uint32_t i) const {
    return Wire::Load(params_.input, Start(params_.input_runs, p, i) + i);
  }

  __device__ void Store(int p, uint32_t i, int lanes, const Unit& unit) const {
    Wire::Store(params_.output, Start(params_.output_runs, p, i) + i, lanes, unit);
  }

  // A plain unit of our own chunk, or else of a slot. Choosing the address takes no branch.
  __device__ Unit LoadOwnOr(bool own, const void* slot, uint32_t i) const {
    const int64_t start = Start(params_.input_runs, params_.comm.rank, i);
    return LoadSlot(own ? static_cast<const Unit*>(params_.input) + start : slot, i);
  }

 private:
  // Where the tile would begin if it had no gaps before unit i.
  __device__ int64_t Start(const Runs& runs, int p, uint32_t i) const {
    return params_.starts[p] + (kHasGaps ? runs(tile_.begin() + i) - i : tile_.begin());
  }

  const KernelParams& params_;
  const Tile& tile_;
};

// The steps that one thread group takes for one tile of every chunk.
template <class Wire, int kRanks, class Operands, class Hooks>
class Shots {
 public:
  using Unit = typename Wire::Unit;
  using Packet = typename Wire::Packet;

  __device__ Shots(const KernelParams& params, SimpleProtocol& protocol, Hooks& hooks,
                   const Tile& tile, const Operands& operands)
      : params_(params), protocol_(protocol), hooks_(hooks), tile_(tile), operands_(operands) {}

  // False if the group has failed.
  template <Operation kOperation>
  __device__ bool Run() {
    if constexpr (kOperation == Operation::kAllReduce) {
      return AllReduce();
    } else if constexpr (kOperation == Operation::kReduceScatter) {
      return ReduceScatter();
    } else {
      static_assert(kOperation == Operation::kAllGather);
      return AllGather();
    }
  }

 private:
  // A codec encodes a rank's own chunk too, so that a value's error does not depend on which
  // rank sums it. A rank sends that chunk to itself. With two ranks, a thread has enough registers
  // to encode it while summing instead.
  static constexpr bool kCodedPair = Wire::kIsCoded && kRanks == 2;

  __device__ bool AllReduce() {
    if (!Scatter()) return false;
    Reduce([&](uint32_t i, typename Wire::Sum& sum) { Share(i, sum.TakePacket()); });
    return Gather();
  }

  __device__ bool ReduceScatter() {
    if (!Scatter()) return false;
    Reduce([&](uint32_t i, typename Wire::Sum& sum) { Store(0, i, sum.TakeUnit()); });
    return true;
  }

  __device__ bool AllGather() {
    SweepOne<Wire::kUnitDepth>(
        tile_.size(), [&](uint32_t i) { return operands_.Load(0, i); },
        [&](uint32_t i, const auto& unit) {
          hooks_.AwaitSending(i);
          Share(i, Wire::Encode(unit));
        });
    return Gather();
  }

  // Sends chunk p to rank p.
  __device__ bool Scatter() {
    auto load = [&](uint32_t i, int p) { return operands_.Load(p, i); };
    auto send = [&](uint32_t i, int p, const Unit& unit) {
      hooks_.AwaitSending(i);
      Wire::Send(protocol_.To(p), SeatOf(i), Wire::Encode(unit));
    };
    if constexpr (kCodedPair) {  // has no registers to spare for a rank that it skips
      const int peer = 1 - rank();
      SweepOne<Wire::kUnitDepth>(
          tile_.size(), [&](uint32_t i) { return load(i, peer); },
          [&](uint32_t i, const Unit& unit) { send(i, peer, unit); });
    } else {
      Sweep<kRanks, Wire::kUnitDepth>(
          tile_.size(), ranks(), [&](int p) { return Wire::kIsCoded || p != rank(); }, load, send);
    }
    return protocol_.Exchange();
  }

  // Sums our chunk in rank order, and calls finish(i, sum) for each unit.
  template <class Finish>
  __device__ void Reduce(Finish finish) {
    typename Wire::Sum sum(params_.reduction);
    if constexpr (kCodedPair) {
      for (uint32_t i = threadIdx.x; i < tile_.size(); i += blockDim.x) {
        const Unit ours = operands_.Load(rank(), i);
        const Packet theirs = Wire::Receive(protocol_.From(1 - rank()), SeatOf(i));
        sum.Add(Wire::Encode(ours));  // the order of two terms makes no difference
        sum.Add(theirs);
        finish(i, sum);
      }
    } else {
      hooks_.BeginPass();
      Sweep<kRanks, Wire::kPacketDepth>(
          tile_.size(), ranks(), [](int) { return true; },
          [&](uint32_t i, int p) {
            hooks_.AwaitReading(i);
            if constexpr (Wire::kIsCoded) {
              return Wire::Receive(protocol_.FromAny(p), SeatOf(i));
            } else {
              return operands_.LoadOwnOr(p == rank(), protocol_.From(p), i);
            }
          },
          [&](uint32_t, int, const Packet& packet) { sum.Add(packet); },
          [&](uint32_t i) { finish(i, sum); });
    }
  }

  // Puts a unit of our chunk into every rank's output.
  __device__ void Share(uint32_t i, const Packet& packet) {
    [[maybe_unused]] constexpr int kUnrolled = Wire::kPacketDepth > 1 ? kRanks : 1;
    _Pragma("unroll kUnrolled") for (int p = 0; p < kRanks; ++p) {
      if (protocol_.NeedsCopy(p)) Wire::Send(protocol_.To(p), SeatOf(i), packet);
    }
    Store(rank(), i, Wire::Decode(packet));
  }

  __device__ bool Gather() {
    if (!protocol_.Exchange()) return false;
    hooks_.BeginPass();
    Sweep<kRanks, Wire::kPacketDepth>(
        tile_.size(), ranks(), [&](int p) { return p != rank(); },
        [&](uint32_t i, int p) {
          hooks_.AwaitReading(i);
          return Wire::Receive(protocol_.Shared(p), SeatOf(i));
        },
        [&](uint32_t i, int p, const Packet& packet) { Store(p, i, Wire::Decode(packet)); });
    return true;
  }

  __device__ void Store(int p, uint32_t i, const Unit& unit) {
    operands_.Store(p, i, LanesAt(i, tile_.size()), unit);
  }

  __device__ Seat SeatOf(uint32_t i) const { return {params_.tile, i, LanesAt(i, tile_.size())}; }

  __device__ int rank() const { return params_.comm.rank; }
  __device__ int ranks() const { return params_.comm.ranks; }

  const KernelParams& params_;
  SimpleProtocol& protocol_;
  Hooks& hooks_;
  const Tile& tile_;
  const Operands& operands_;
};

// A whole call on one array.
template <Operation kOperation, class Wire, int kRanks, bool kHasGaps = true, class Hooks>
__device__ __forceinline__ void Stage(const KernelParams& params, Hooks& hooks) {
  SimpleProtocol protocol(params.comm, params.tile * Wire::kGeometry.packet_bytes);
  bool ok = protocol.Open();
  for (Tile tile(params); ok && tile; ++tile) {
    const OneArray<Wire, kHasGaps> operands(params, tile);
    Shots<Wire, kRanks, OneArray<Wire, kHasGaps>, Hooks> shots(params, protocol, hooks, tile,
                                                               operands);
    hooks.Before(tile);
    ok = shots.template Run<kOperation>();
    if (ok) hooks.After();
  }
  if (ok) {
    protocol.Close();
  } else {
    Poison(params, kOperation == Operation::kReduceScatter ? 1 : params.comm.ranks,
           Wire::kStoredVectors);
  }
}

template <Operation kOperation, class Wire, int kRanks>
__global__ void __launch_bounds__(Wire::kGeometry.threads, 1)
    SimpleTwoShot(const __grid_constant__ KernelParams params) {
  OverlapHooks<kOperation> hooks(params);
  Stage<kOperation, Wire, kRanks>(params, hooks);
  hooks.End();
}

// The same for plain calls that run alone, on arrays in one piece.
template <Operation kOperation, class Format, int kRanks>
__global__ void __launch_bounds__(kPlainGeometry.threads, 1)
    LeanTwoShot(const __grid_constant__ KernelParams params) {
  NoHooks hooks;
  Stage<kOperation, Plain<Format>, kRanks, /*kHasGaps=*/false>(params, hooks);
}

// The low-latency protocol reserves a bit pattern, which codes cannot spare.
template <Operation kOperation>
CollectiveKernel FindCodedKernel(const KernelKey& key) {
  if (key.protocol != Protocol::kSimple) return nullptr;
  return WithCodedWire(key.collective.dtype, key.collective.compression,
                       []<class Wire>(Wire) -> CollectiveKernel {
                         return &kKernel<SimpleTwoShot<kOperation, Wire, kMaxRanks>>;
                       });
}

}  // namespace jaxreduce::gpu
