// Holds back the loads of a tile until its rows of A are there.
#pragma once

#include "gpu/gemm/async_input.cuh"
#include "gpu/gemm/gemm.h"
#include "gpu/protocol/progress.cuh"

namespace jaxreduce::gpu::sm90 {

// For all threads of the warp that loads.
class Arrival {
 public:
  __device__ explicit Arrival(const Gemm& gemm) : g_(gemm) {}

  __device__ bool IsOwnChunk(int row) const {
    return g_.gathering.progress.counts && row / g_.scheduler.chunk_rows() == g_.scheduler.first;
  }

  // False if a signal didn't come in time, now or before.
  __device__ bool Await(int row) {
    if (row == g_.scheduler.rows || IsOwnChunk(row)) return ok_;
    const int tile_rows = TileRows(g_.shape);
    if (g_.signals.raised && ok_) {
      const int chunk_rows = g_.signals.chunk_rows;
      const int last_row = min((row + 1) * tile_rows, g_.args.m) - 1;
      ok_ = AwaitChunks(g_.signals, row * tile_rows / chunk_rows + threadIdx.x % 32,
                        last_row / chunk_rows, 32);
    }
    if (g_.gathering.progress.counts) {
      const int64_t bytes =
          int64_t{row % g_.scheduler.chunk_rows() + 1} * tile_rows * g_.args.k * 2;
      const int64_t items = (bytes + g_.gathering.item_bytes - 1) / g_.gathering.item_bytes;
      AwaitItems(g_.gathering.progress, items, threadIdx.x % 32, 32);
    }
    __syncwarp();
    ok_ = __all_sync(~0u, ok_);
    // The TMA unit reads through another proxy than the one whose stores were just acquired.
    asm volatile("fence.proxy.async.global;" ::: "memory");
    return ok_;
  }

 private:
  const Gemm& g_;
  bool ok_ = true;
};

}  // namespace jaxreduce::gpu::sm90
