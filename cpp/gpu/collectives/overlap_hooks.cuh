// What a collective does when it runs beside a GEMM. Without one, these do nothing.
#pragma once

#include "gpu/collectives/tiles.cuh"
#include "gpu/protocol/progress.cuh"

namespace jaxreduce::gpu {

// For a kernel that never does.
struct NoHooks {
  __device__ bool Feeds() const { return false; }
  __device__ bool Follows() const { return false; }
  __device__ void Before(const Tile&) const {}
  __device__ void After() const {}
  __device__ void BeginPass() const {}
  __device__ void AwaitSending(uint32_t) const {}
  __device__ void AwaitReading(uint32_t) const {}
};

template <Operation kOperation>
class OverlapHooks {
 public:
  __device__ explicit OverlapHooks(const KernelParams& params) : overlap_(params.overlap) {
    if (Feeds()) BeginProducing(overlap_.progress, threadIdx.x == 0, Worker());
  }

  // Whether a GEMM reads the output, or writes the input, while this kernel runs.
  __device__ bool Feeds() const {
    return kOperation == Operation::kAllGather && overlap_.progress.counts;
  }
  __device__ bool Follows() const {
    return kOperation != Operation::kAllGather && overlap_.progress.counts;
  }

  __device__ void Before(const Tile& tile) {
    if (Follows()) {
      const int rows = (tile.begin() + tile.size() - 1) / overlap_.row_units + 1;
      AwaitItems(overlap_.progress, overlap_.scheduler.ItemsFor(rows), threadIdx.x, blockDim.x);
      SyncThreadGroup(threadIdx.y);
    }
    limited_ = (Feeds() || Follows()) && tile.begin() < overlap_.rate_limit.length;
    BeginPass();
  }

  // A pass over a tile sends it, or reads what has arrived. These limit the rate of a pass by
  // delaying unit i. Accesses that are issued faster than the interconnect takes them fill the
  // GPU's queues, and the GEMM's loads then wait behind them.
  __device__ void BeginPass() { began_ = limited_ ? Cycles() : 0; }
  __device__ void AwaitSending(uint32_t i) const {
    if (overlap_.rate_limit.awaits_stores) AwaitStores();
    AwaitTurn(i, overlap_.rate_limit.sending_cycles);
  }
  __device__ void AwaitReading(uint32_t i) const {
    AwaitTurn(i, overlap_.rate_limit.reading_cycles);
  }

  __device__ void After() { Announce(Worker() + ++finished_ * overlap_.progress.workers); }

  // After a failure the output is NaN by now, which the matmul carries into its result.
  __device__ void End() const {
    Announce(kAllFinished);
    if (Follows()) EndConsuming();
  }

 private:
  static constexpr float kLongestPassCycles = 1 << 24;  // far below where the count wraps around

  __device__ static uint32_t Cycles() { return clock64(); }
  __device__ static int Worker() { return threadIdx.y * gridDim.x + blockIdx.x; }  // as in Tile

  __device__ void AwaitTurn(uint32_t i, float cycles_per_unit) const {
    if (!limited_) return;
    const uint32_t due = fminf(i / kWarp * kWarp * cycles_per_unit, kLongestPassCycles);
    while (Cycles() - began_ < due) Sleep(20);
  }

  __device__ void Announce(uint32_t count) const {
    if (!Feeds()) return;
    SyncThreadGroup(threadIdx.y);
    if (threadIdx.x == 0) Count(overlap_.progress, Worker()).store(count, kRelease);
  }

  const Overlap& overlap_;
  uint32_t finished_ = 0;
  bool limited_ = false;
  uint32_t began_ = 0;
};

}  // namespace jaxreduce::gpu
