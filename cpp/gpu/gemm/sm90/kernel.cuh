// The GEMM kernel. A block has three warp groups. One warp of the first group loads, and the other
// two groups multiply. A schedule, from dense.cuh or grouped.cuh, says which tiles there are.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "gpu/gemm/sm90/epilogue.cuh"
#include "gpu/gemm/sm90/items.cuh"
#include "gpu/gemm/sm90/mainloop.cuh"
#include "gpu/gemm/sm90/scales.cuh"
#include "gpu/protocol/progress.cuh"
#include "platform/launch.h"

namespace jaxreduce::gpu::sm90 {

template <class Schedule, class Loop, class Format>
struct GemmKernel {
  static constexpr int kThreads = kWarpGroup + kConsumers, kSharedBytes = 227 << 10;
  static_assert(Pipeline::kMostStages + 2 <= Items::Ring::kLength);

  using Params = typename Schedule::Params;
  using Output = Epilogue<Schedule::kTransposed, Loop::kParts == 2 ? 2 : 4>;

  struct Shared {
    std::byte stages[kSharedBytes - sizeof(typename Output::Staging) - 2048];
    typename Output::Staging staging;
    Pipeline::Control control;
    Items::Ring claims;
  };
  static_assert(sizeof(Shared) == kSharedBytes);

  __device__ static void Run(const Params& params, Shared& shared) {
    Schedule schedule(params);
    shared.control.Initialize();
    shared.claims.Clear();
    cute::cluster_sync();

    const Pipeline pipeline(shared.control, shared.stages, sizeof(shared.stages),
                            Loop::StageBytes(schedule.most_n()));
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp < kWarpGroup / 32) {
      cutlass::arch::warpgroup_reg_dealloc<72>();
      if (warp == 0) Load(schedule, Items(params.gemm.claims, shared.claims), pipeline);
      if (warp == 1) schedule.RunBeside();
    } else {
      cutlass::arch::warpgroup_reg_alloc<216>();
      Multiply(schedule, pipeline, Output(shared.staging));
    }
  }

 private:
  __device__ static void Load(Schedule& schedule, Items items, Pipeline pipeline) {
    const bool is_first = cute::elect_one_sync();
    for (int item = items.Next(); auto tile = schedule.Find(item); item = items.Next()) {
      tile->item = item;
      tile->poisoned = !schedule.AwaitInput(*tile);
      if (is_first) Loop::Load(*tile, pipeline);
      __syncwarp();
    }
    if (!is_first) return;
    Loop::Load({.item = kAllFinished}, pipeline);
    pipeline.AwaitAllReleases();
  }

  __device__ static void Multiply(const Schedule& schedule, Pipeline pipeline, Output output) {
    Tile tile;
    do {
      pipeline.AwaitFull();
      tile = pipeline.tile();
      const bool is_scaled = Loop::kIsScaled && tile.k.length;
      if (is_scaled) schedule.ScalesOf(tile).Prefetch(tile);
      typename Loop::Sums sums;
      Loop::Multiply(tile, pipeline, sums);
      // The tile before this one was stored long ago, so announcing it now costs no wait.
      schedule.Announce(tile.item, output);
      JR_UNROLL for (int part = 0; part < Loop::kParts; ++part) {
        const int offset = (2 * part + ConsumerGroup()) * kWgmmaM;
        if (offset >= tile.m.length) continue;
        if (is_scaled) schedule.ScalesOf(tile).Apply(sums[part], tile, offset);
        if (tile.poisoned || tile.k.length == 0) {
          JR_UNROLL for (float& sum : sums[part]) sum = tile.poisoned ? NAN : 0;
        }
        Store(schedule, output, sums[part], tile, offset);
      }
    } while (tile.item != kAllFinished);
    output.Drain();
  }

  __device__ static void Store(const Schedule& schedule, Output& output, const auto&... what) {
    if constexpr (Schedule::kTransposed) {
      if (schedule.has_float32_result()) {
        return output.template Store<Float32, Loop::kIsInterleaved>(what...);
      }
    }
    output.template Store<Format, Loop::kIsInterleaved>(what...);
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    RunGemm(const __grid_constant__ typename Kernel::Params params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) std::byte memory[];
  Kernel::Run(params, *reinterpret_cast<typename Kernel::Shared*>(memory));
#else
  Trap();
#endif
}

template <class Schedule, class Loop, class Format, class Problem>
void Launch(const Problem& gemm, Stream stream, bool beside_previous = false) {
  using Kernel = GemmKernel<Schedule, Loop, Format>;
  kKernel<RunGemm<Kernel>, Kernel::kSharedBytes, /*kSm90=*/true>.Enqueue(
      Schedule::template Describe<Loop, typename Kernel::Output>(gemm), stream,
      {.grid = 2 * gemm.clusters,
       .block = Kernel::kThreads,
       .in_pairs = true,
       .beside_previous = beside_previous});
}

}  // namespace jaxreduce::gpu::sm90
