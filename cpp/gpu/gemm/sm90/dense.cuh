// The dense schedule. It holds back the loads of a tile until its rows of A are there, and tells a
// kernel that sends D which tiles are finished.
#pragma once

#include <cuda/std/optional>

#include "gpu/gemm/async_input.cuh"
#include "gpu/gemm/gemm.h"
#include "gpu/gemm/sm90/scales.cuh"
#include "gpu/protocol/progress.cuh"

namespace jaxreduce::gpu::sm90 {

// Every thread makes one, before the cluster's first barrier.
template <TileShape kShape>
class Dense {
 public:
  static constexpr bool kTransposed = false;
  static constexpr int kM = TileRows(kShape), kN = TileColumns(kShape);

  struct Params {
    Matrix a, own_chunk, b, d;
    Gemm gemm;
  };

  template <class Loop, class Output>
  static Params Describe(const Gemm& gemm) {
    const GemmArgs& p = gemm.args;
    const void* own = gemm.gathering.own_chunk;
    const Matrix a = p.column_major_a ? Matrix::Stacked(p.a, 1, p.k, p.m, Loop::A::box())
                                      : Matrix::Stacked(p.a, 1, p.m, p.k, Loop::A::box());
    return {a, own ? Matrix::Stacked(own, 1, p.m / gemm.scheduler.chunks, p.k, Loop::A::box()) : a,
            p.column_major_b ? Matrix::Stacked(p.b, 1, p.n, p.k, Loop::B::box())
                             : Matrix::Stacked(p.b, 1, p.k, p.n, Loop::B::box()),
            Matrix::Stacked(p.d, 1, p.m, p.n, Output::Patch(2)), gemm};
  }

  __device__ explicit Dense(const Params& params) : params_(params), g_(params.gemm) {
    if (g_.departure.counts) BeginProducing(g_.departure, threadIdx.x == 0, blockIdx.x);
  }

  __device__ int most_n() const { return kN; }

  __device__ cuda::std::optional<Tile> Find(int item) const {
    if (item >= g_.scheduler.items()) return {};
    const auto [row, column] = g_.scheduler.At(item, blockIdx.x % 2);
    Part a{&params_.a, 0};
    if (IsOwnChunk(row)) {
      a = {&params_.own_chunk, 0, false, (row - g_.scheduler.PlaceOf(row)) * kM};
    }
    return Tile{.m = {row * kM, max(min(g_.args.m - row * kM, kM), 0)},
                .n = {column * kN, min(g_.args.n - column * kN, kN)},
                .k = {0, g_.args.k},
                .a = a,
                .b = {&params_.b, 0},
                .c = {&params_.d, 0}};
  }

  // For all threads of the warp that loads. False if a signal didn't come in time, now or before.
  __device__ bool AwaitInput(const Tile& tile) {
    const int row = tile.m.first / kM, lane = threadIdx.x % 32;
    if (tile.m.length == 0 || IsOwnChunk(row)) return ok_;
    if (g_.signals.raised && ok_) {
      const int chunk_rows = g_.signals.chunk_rows, last_row = tile.m.first + tile.m.length - 1;
      ok_ = AwaitChunks(g_.signals, tile.m.first / chunk_rows + lane, last_row / chunk_rows, 32);
    }
    if (g_.gathering.progress.counts) {
      AwaitItems(g_.gathering.progress, g_.gathering.ItemsFor(g_.scheduler.PlaceOf(row)), lane, 32);
    }
    __syncwarp();
    ok_ = __all_sync(~0u, ok_);
    // The TMA unit reads through another proxy than the one whose stores were just acquired.
    asm volatile("fence.proxy.async.global;" ::: "memory");
    return ok_;
  }

  // For a warp that neither loads nor multiplies.
  __device__ void RunBeside() const {
    if (!g_.gathering.progress.counts) return;
    EndConsuming();
    AllowNextKernel();  // more clusters, for the SMs that the gather has left
  }

  __device__ Scales<false> ScalesOf(const Tile&) const {
    return {g_.args.row_scales, g_.args.column_scales};
  }

  // For all threads that multiply: this block has stored its tiles of the first `items`.
  template <class Output>
  __device__ void Announce(uint32_t items, const Output& output) const {
    if (!g_.departure.counts) return;
    output.Drain();
    asm volatile("barrier.sync 1, %0;" ::"n"(kConsumers) : "memory");
    if (threadIdx.x == kWarpGroup) Count(g_.departure, blockIdx.x).store(items, kRelease);
  }

 private:
  __device__ bool IsOwnChunk(int row) const {
    return g_.gathering.own_chunk && g_.scheduler.ChunkOf(row) == g_.scheduler.first;
  }

  const Params& params_;
  const Gemm& g_;
  bool ok_ = true;
};

}  // namespace jaxreduce::gpu::sm90
