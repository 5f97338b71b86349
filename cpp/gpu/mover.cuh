// What a streaming kernel does when it runs beside a matmul. Otherwise these do nothing.
#pragma once

#include "gpu/progress.cuh"
#include "gpu/tiles.cuh"

namespace jaxreduce::gpu {

template <Operation kOperation>
class Mover {
 public:
  __device__ explicit Mover(const Call& call) : overlap_(call.overlap) {
    if (Feeds()) BeginProducing(overlap_.progress, threadIdx.x == 0, Worker());
  }

  __device__ void Before(const Tile& tile) const {
    if (!Follows()) return;
    const int rows = (tile.begin() + tile.size() - 1) / overlap_.row_units + 1;
    AwaitItems(overlap_.progress, overlap_.schedule.ItemsFor(rows), threadIdx.x, blockDim.x);
    TeamSync(threadIdx.y);
  }

  __device__ void After() { Announce(++finished_); }

  // After a failure the output is NaN by now, which the matmul carries into its result.
  __device__ void End() const {
    Announce(kAllFinished);
    if (Follows()) EndConsuming();
  }

 private:
  __device__ bool Feeds() const {
    return kOperation == Operation::kAllGather && overlap_.progress.counts;
  }
  __device__ bool Follows() const {
    return kOperation == Operation::kReduceScatter && overlap_.progress.counts;
  }
  __device__ static int Worker() { return threadIdx.y * gridDim.x + blockIdx.x; }  // as in Tile

  __device__ void Announce(uint32_t count) const {
    if (!Feeds()) return;
    TeamSync(threadIdx.y);
    if (threadIdx.x == 0)
      Count(overlap_.progress, Worker()).store(count, cuda::memory_order_release);
  }

  const Overlap& overlap_;
  uint32_t finished_ = 0;
};

}  // namespace jaxreduce::gpu
