// Two-shot, streamed: each rank sums one chunk of the inputs, then sends that sum to its peers. Two
// trips over the link, for 2 (W - 1) / W times the input in traffic. Reduce-scatter is the first
// shot and all-gather the second.
#pragma once

#include "gpu/collectives/codecs.cuh"
#include "gpu/collectives/overlap_hooks.cuh"
#include "gpu/collectives/tiles.cuh"
#include "gpu/protocol/simple.cuh"

namespace jaxreduce::gpu {

// The steps that one thread group takes for one tile of every chunk.
template <class Codec, int kRanks, class OverlapHooks>
class Shots {
 public:
  using Unit = typename Codec::Unit;
  using Packet = typename Codec::Packet;

  __device__ Shots(const KernelParams& params, SimpleProtocol& protocol, OverlapHooks& hooks,
                   const Tile& tile)
      : params_(params), protocol_(protocol), hooks_(hooks), tile_(tile) {}

  __device__ bool AllReduce() {
    if (!Scatter()) return false;
    Reduce(
        [&](uint32_t i, typename Codec::Sum& sum) { Share(i, sum.TakePacket(params_.divisor)); });
    return Gather();
  }

  __device__ bool ReduceScatter() {
    if (!Scatter()) return false;
    Reduce([&](uint32_t i, typename Codec::Sum& sum) {
      Store(tile_.begin(), i, sum.TakeUnit(params_.divisor));
    });
    return true;
  }

  __device__ bool AllGather() {
    SweepOne<Codec::kUnitDepth>(
        tile_.size(), [&](uint32_t i) { return Codec::Load(params_.input, tile_.begin() + i); },
        [&](uint32_t i, const Unit& unit) {
          hooks_.AwaitSending(i);
          Share(i, Codec::Encode(unit));
        });
    return Gather();
  }

 private:
  // A lossy codec takes our own chunk too: a value's error must not depend on which rank sums it.
  // We send that chunk to ourselves, except in a pair, which has the registers to encode it as it
  // sums.
  static constexpr bool kCodedPair = Codec::kLossy && kRanks == 2;

  // Sends chunk p to rank p.
  __device__ bool Scatter() {
    auto load = [&](uint32_t i, int p) { return Codec::Load(params_.input, Start(p) + i); };
    auto send = [&](uint32_t i, int p, const Unit& unit) {
      hooks_.AwaitSending(i);
      Codec::Send(protocol_.To(p), params_.tile, i, Codec::Encode(unit));
    };
    if constexpr (kCodedPair) {  // has no registers to spare for a rank that it skips
      const int peer = 1 - rank();
      SweepOne<Codec::kUnitDepth>(
          tile_.size(), [&](uint32_t i) { return load(i, peer); },
          [&](uint32_t i, const Unit& unit) { send(i, peer, unit); });
    } else {
      Sweep<kRanks, Codec::kUnitDepth>(
          tile_.size(), ranks(), [&](int p) { return Codec::kLossy || p != rank(); }, load, send);
    }
    return protocol_.Exchange();
  }

  // Sums our chunk in rank order, and calls finish(i, sum) for each unit.
  template <class Finish>
  __device__ void Reduce(Finish finish) {
    const Unit* chunk = static_cast<const Unit*>(params_.input) + Start(rank());
    typename Codec::Sum sum;
    if constexpr (kCodedPair) {
      for (uint32_t i = threadIdx.x; i < tile_.size(); i += blockDim.x) {
        const Unit ours = Codec::Load(chunk, i);
        const Packet theirs = Codec::Receive(protocol_.From(1 - rank()), params_.tile, i);
        sum.Add(Codec::Encode(ours));  // the order of two terms makes no difference
        sum.Add(theirs);
        finish(i, sum);
      }
    } else {
      const void* ours = Codec::kLossy ? protocol_.FromSelf() : static_cast<const void*>(chunk);
      hooks_.BeginPass();
      Sweep<kRanks, Codec::kPacketDepth>(
          tile_.size(), ranks(), [](int) { return true; },
          [&](uint32_t i, int p) {
            hooks_.AwaitReading(i);
            return Codec::Receive(p == rank() ? ours : protocol_.From(p), params_.tile, i);
          },
          [&](uint32_t, int, const Packet& packet) { sum.Add(packet); },
          [&](uint32_t i) { finish(i, sum); });
    }
    if (params_.discards) protocol_.Discard();
  }

  // Puts a unit of our chunk into every rank's output.
  __device__ void Share(uint32_t i, const Packet& packet) {
    JR_UNROLL for (int p = 0; p < kRanks; ++p) {
      if (p < ranks() && p != rank()) Codec::Send(protocol_.To(p), params_.tile, i, packet);
    }
    Store(Start(rank()), i, Codec::Decode(packet));
  }

  __device__ bool Gather() {
    if (!protocol_.Exchange()) return false;
    hooks_.BeginPass();
    Sweep<kRanks, Codec::kPacketDepth>(
        tile_.size(), ranks(), [&](int p) { return p != rank(); },
        [&](uint32_t i, int p) {
          hooks_.AwaitReading(i);
          return Codec::Receive(protocol_.From(p), params_.tile, i);
        },
        [&](uint32_t i, int p, const Packet& packet) {
          Store(Start(p), i, Codec::Decode(packet));
        });
    if (params_.discards) protocol_.Discard();
    return true;
  }

  __device__ void Store(int64_t start, uint32_t i, const Unit& unit) {
    const int lanes = min(tile_.size() - i / kWarp * kWarp, uint32_t{kWarp});
    Codec::Store(params_.output, start + i, lanes, unit);
  }

  __device__ int64_t Start(int p) const { return params_.starts[p] + tile_.begin(); }
  __device__ int rank() const { return params_.comm.rank; }
  __device__ int ranks() const { return params_.comm.ranks; }

  const KernelParams& params_;
  SimpleProtocol& protocol_;
  OverlapHooks& hooks_;
  const Tile& tile_;
};

template <Operation kOperation, class Codec, int kRanks>
__global__ void __launch_bounds__(Codec::kGeometry.threads, 1)
    SimpleTwoShot(const __grid_constant__ KernelParams params) {
  OverlapHooks<kOperation> hooks(params);
  SimpleProtocol protocol(params.comm, params.tile * Codec::kGeometry.packet_bytes);
  bool ok = protocol.Open();
  for (Tile tile(params); ok && tile; ++tile) {
    Shots<Codec, kRanks, OverlapHooks<kOperation>> shots(params, protocol, hooks, tile);
    hooks.Before(tile);
    if constexpr (kOperation == Operation::kAllReduce) ok = shots.AllReduce();
    if constexpr (kOperation == Operation::kReduceScatter) ok = shots.ReduceScatter();
    if constexpr (kOperation == Operation::kAllGather) ok = shots.AllGather();
    if (ok) hooks.After();
  }
  if (ok) {
    protocol.Close();
  } else {
    Poison(params, kOperation == Operation::kReduceScatter ? 1 : params.comm.ranks,
           sizeof(typename Codec::Unit) / sizeof(Vector));
  }
  hooks.End();
}

}  // namespace jaxreduce::gpu
