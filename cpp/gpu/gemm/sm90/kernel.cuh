// The GEMM kernel: CUTLASS's TMA and wgmma main loop, driven by our tile scheduler. A block has
// three warp groups. One warp of the first group loads, and the other two groups multiply.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "gpu/gemm/sm90/arrival.cuh"
#include "gpu/gemm/sm90/epilogue.cuh"
#include "gpu/gemm/sm90/items.cuh"
#include "gpu/gemm/sm90/mainloop.cuh"
#include "gpu/gemm/sm90/scales.cuh"
#include "platform/launch.h"

namespace jaxreduce::gpu::sm90 {

template <class Operand, class Format, TileShape kShape, bool kColumnMajorB>
struct GemmKernel {
  static constexpr bool kIsScaled = std::is_same_v<Operand, E4M3>;
  static constexpr int kTileM = TileRows(kShape), kTileN = TileColumns(kShape), kTileK = 64;
  static constexpr int kWarpGroup = 128, kConsumers = 2 * kWarpGroup;
  static constexpr int kThreads = kWarpGroup + kConsumers;
  static constexpr int kStages = kShape == TileShape::k128x128 ? 6 : 4;
  static_assert(kStages + 2 <= Items::Ring::kLength);

  using Mainloop =
      typename MainloopFor<Operand, kTileM, kTileN, kTileK, kStages, kColumnMajorB>::Type;
  using Cluster = typename Mainloop::DispatchPolicy::ClusterShape;
  using Pipeline = typename Mainloop::MainloopPipeline;
  using Output = Epilogue<Format, kShape == TileShape::k256x160 ? 2 : 4>;

  struct Params {
    typename Mainloop::Params operands;
    typename Mainloop::Params own_chunk;
    alignas(128) cute::TmaDescriptor d;
    Gemm gemm;
  };

  struct Shared {
    typename Mainloop::TensorStorage operands;
    typename Output::Staging staging[kConsumers / 32];
    typename Mainloop::PipelineStorage pipeline;
    Items::Ring claims;
    volatile bool poisoned;
  };

  static Params Describe(const Gemm& gemm) {
    const GemmArgs& p = gemm.args;
    auto operands = [&](const void* a, int m) {
      typename Mainloop::Arguments arguments{
          static_cast<const Element*>(a), {}, static_cast<const Element*>(p.b), {}};
      cute::get<0>(arguments.dA) = p.k;
      cute::get<kColumnMajorB ? 0 : 1>(arguments.dB) = kColumnMajorB ? p.k : p.n;
      return Mainloop::to_underlying_arguments(cute::make_shape(m, p.n, p.k, 1), arguments,
                                               nullptr);
    };
    const auto all = operands(p.a, p.m);
    const void* own = gemm.gathering.own_chunk;
    return {all, own ? operands(own, p.m / gemm.scheduler.chunks) : all,
            Output::Describe(p.d, p.m, p.n), gemm};
  }

  __device__ static void Run(const Params& params, Shared& shared) {
    const Gemm& gemm = params.gemm;
    if (gemm.departure.counts) BeginProducing(gemm.departure, threadIdx.x == 0, blockIdx.x);
    const int group = cutlass::canonical_warp_group_idx();
    const int warp = cutlass::canonical_warp_idx_sync();
    const bool loads = warp == 0;
    typename Pipeline::Params roles;
    if (loads) roles.role = Pipeline::ThreadCategory::Producer;
    if (group != 0) roles.role = Pipeline::ThreadCategory::Consumer;
    roles.is_leader = threadIdx.x % kWarpGroup == 0;
    roles.num_consumers = kConsumers;
    roles.transaction_bytes = Mainloop::TmaTransactionBytes;
    Pipeline pipeline(shared.pipeline, roles, Cluster{});
    if (threadIdx.x == 0) shared.poisoned = false;
    shared.claims.Clear();
    cute::cluster_sync();

    if (group == 0) {
      cutlass::arch::warpgroup_reg_dealloc<40>();
      if (loads) Load(params, pipeline, shared);
      if (warp == 1 && gemm.gathering.progress.counts) {
        EndConsuming();
        AllowNextKernel();  // more clusters, for the SMs that the gather has left
      }
    } else {
      cutlass::arch::warpgroup_reg_alloc<232>();
      Multiply(params, pipeline, shared);
    }
  }

 private:
  __device__ static int Steps(const Gemm& gemm) { return (gemm.args.k + kTileK - 1) / kTileK; }

  __device__ static void Load(const Params& params, Pipeline pipeline, Shared& shared) {
    const Gemm& gemm = params.gemm;
    const TileScheduler& scheduler = gemm.scheduler;
    const auto shape = cute::make_shape(gemm.args.m, gemm.args.n, gemm.args.k, 1);
    const int half = blockIdx.x % 2, steps = Steps(gemm);
    Mainloop mainloop;
    Arrival arrival(gemm);
    auto state = cutlass::make_producer_start_state<Pipeline>();
    for (Items items(gemm, shared.claims); items.Next();) {
      const auto [row, column] = items.tile();
      if (!arrival.Await(row)) shared.poisoned = true;
      const bool own = arrival.IsOwnChunk(row);
      const auto& source = own ? params.own_chunk : params.operands;
      mainloop.load(source, pipeline, state, mainloop.load_init(shape, source),
                    cute::make_coord(own ? row % scheduler.chunk_rows() : row, column, cute::_, 0),
                    cute::make_coord_iterator(steps), steps, threadIdx.x, half, shared.operands);
      state.advance(steps);
    }
    mainloop.load_tail(pipeline, state);
  }

  __device__ static void Multiply(const Params& params, Pipeline pipeline, Shared& shared) {
    const Gemm& gemm = params.gemm;
    const int thread = threadIdx.x - kWarpGroup, warp = thread / 32, steps = Steps(gemm);
    Mainloop mainloop;
    Output output(params.d, shared.staging[warp]);
    typename Mainloop::PipelineState state;
    auto announce = [&](uint32_t count) {
      output.Drain();
      asm volatile("barrier.sync 1, %0;" ::"n"(kConsumers) : "memory");
      if (thread == 0) Count(gemm.departure, blockIdx.x).store(count, kRelease);
    };
    for (Items items(gemm, shared.claims); items.Next();) {
      const auto [row, column] = items.tile();
      const int first_row = row * kTileM + warp * Output::kRows;
      if constexpr (kIsScaled) {
        PrefetchScales<kTileM, kTileN>(gemm.args, first_row, column * kTileN);
      }
      auto sums = cute::partition_fragment_C(typename Mainloop::TiledMma{},
                                             cute::Shape<cute::Int<kTileM>, cute::Int<kTileN>>{});
      static_assert(decltype(cute::size<2>(sums))::value == 1, "one wgmma must span the tile");
      mainloop.mma(pipeline, state, sums, steps, thread, shared.operands, params.operands);
      mainloop.mma_tail(pipeline, state, steps);
      state.advance(steps);
      // The tile before this one was stored long ago, so announcing it now costs no wait.
      if (gemm.departure.counts) announce(items.index());
      const bool poisoned = shared.poisoned;
      JR_UNROLL for (int part = 0; part < kTileM / 128; ++part) {
        auto own = sums(cute::_, part, 0);
        if constexpr (kIsScaled) {
          ApplyScales(gemm.args, own, first_row + part * 128, column * kTileN);
        }
        output.Store(own, first_row + part * 128, column * kTileN, poisoned);
      }
    }
    gemm.departure.counts ? announce(kAllFinished) : output.Drain();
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

template <class Kernel>
void Launch(const Gemm& gemm, Stream stream) {
  constexpr int kSharedBytes = sizeof(typename Kernel::Shared);
  static_assert(kSharedBytes <= 227 << 10);
  kKernel<RunGemm<Kernel>, kSharedBytes, /*kSm90=*/true>.Enqueue(
      Kernel::Describe(gemm), stream,
      {.grid = 2 * gemm.clusters,
       .block = Kernel::kThreads,
       .in_pairs = true,
       .beside_previous = gemm.gathering.progress.counts != nullptr});
}

}  // namespace jaxreduce::gpu::sm90
