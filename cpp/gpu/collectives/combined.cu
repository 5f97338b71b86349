#include <algorithm>

#include "gpu/collectives/combined.h"
#include "gpu/collectives/direct_segments.cuh"
#include "gpu/collectives/kernels.h"
#include "gpu/collectives/launch.h"
#include "gpu/collectives/segments.cuh"
#include "gpu/collectives/two_shot.cuh"

namespace jaxreduce::gpu {
namespace {

// As Poison does for one array.
__device__ __noinline__ void PoisonSegments(const CombinedParams& params, int chunks,
                                            int unit_vectors) {
  if (!params.common.has_nan) Trap();
  for (Tile tile(params.common); tile; ++tile) {
    for (int p = 0; p < chunks; ++p) {
      for (uint32_t i = threadIdx.x; i < tile.size() * unit_vectors; i += blockDim.x) {
        StoreAnywhere(params, p, tile.begin() * unit_vectors + i, {~0u, ~0u, ~0u, ~0u});
      }
    }
  }
}

template <Operation kOperation>
__device__ int OutputChunks(const CombinedParams& params) {
  return kOperation == Operation::kReduceScatter ? 1 : params.common.comm.ranks;
}

// with_operands(tile, run) calls run(operands) for a tile, and returns its result.
template <Operation kOperation, class Wire, int kRanks, class WithOperands>
__device__ void StageSegments(const CombinedParams& params, WithOperands with_operands) {
  const KernelParams& common = params.common;
  NoHooks hooks;
  SimpleProtocol protocol(common.comm, common.tile * Wire::kGeometry.packet_bytes);
  bool ok = protocol.Open();
  for (Tile tile(common); ok && tile; ++tile) {
    ok = with_operands(tile, [&]<class Operands>(const Operands& operands) {
      Shots<Wire, kRanks, Operands, NoHooks> shots(common, protocol, hooks, tile, operands);
      return shots.template Run<kOperation>();
    });
  }
  if (ok) {
    protocol.Close();
  } else {
    PoisonSegments(params, OutputChunks<kOperation>(params), kUnitVectors<Wire>);
  }
}

template <Operation kOperation, class Wire, int kRanks>
__global__ void __launch_bounds__(Wire::kGeometry.threads, 1)
    CombinedTwoShot(const __grid_constant__ CombinedParams params) {
  StageSegments<kOperation, Wire, kRanks>(params, [&](const Tile& tile, auto run) {
    const TileInArray<Wire> regular(params, tile);
    return regular ? run(regular) : run(TileAnywhere<Wire>(params, tile));
  });
}

template <Operation kOperation, class Format, int kRanks>
__global__ void __launch_bounds__(kDirectThreads, 1)
    CombinedDirect(const __grid_constant__ CombinedParams params) {
  auto poison = [&] { PoisonSegments(params, OutputChunks<kOperation>(params), 1); };
  if (TrySegmentsDirectly<kOperation, Format, kRanks>(params, poison)) [[likely]]
    return;
  StageSegments<kOperation, Plain<Format>, kRanks>(params, [&](const Tile& tile, auto run) {
    return run(TileAnywhere<Plain<Format>>(params, tile));
  });
}

using CombinedKernel = const Kernel<CombinedParams>*;

template <Operation kOperation, class Format, int kRanks>
CombinedKernel PlainKernel(const Plan& plan) {
  return plan.is_direct() ? &kKernel<CombinedDirect<kOperation, Format, kRanks>>
                          : &kKernel<CombinedTwoShot<kOperation, Plain<Format>, kRanks>>;
}

template <Operation kOperation>
CombinedKernel FindCombinedKernel(const Collective& c, const Plan& plan, int ranks) {
  if constexpr (!TraitsOf(kOperation).is_reduction) {
    return WithUnrolledRanks(ranks, [&]<class Ranks>(Ranks) {
      return PlainKernel<kOperation, Float32, Ranks::value>(plan);
    });
  } else {
    return WithFormatAndRanks(
        c.dtype, ranks, [&]<class Format, class Ranks>(Format, Ranks) -> CombinedKernel {
          if (c.compression == Compression::kNone) {
            return PlainKernel<kOperation, Format, Ranks::value>(plan);
          }
          return WithCodec(c.compression, []<class Codec>(Codec) -> CombinedKernel {
            return &kKernel<CombinedTwoShot<kOperation, Quantized<Format, Codec>, kMaxRanks>>;
          });
        });
  }
}

void LaunchSegments(std::span<const Array> arrays, const CommShape& shape, const DeviceComm& comm,
                    Stream stream) {
  const Collective& c = arrays[0].collective;
  const int unit_bytes = GeometryOf(c).unit_bytes;
  CombinedParams params{
      .common = {}, .is_chunked = c.traits().is_chunked(), .count = 0, .segments = {}};
  int64_t length = 0;
  for (const Array& array : arrays) {
    const int64_t bytes = array.collective.bytes();
    length += CeilDiv(bytes, shape.ranks * unit_bytes);
    params.segments[params.count++] = {
        static_cast<const std::byte*>(array.input), static_cast<std::byte*>(array.output),
        params.is_chunked ? bytes / shape.ranks : bytes, length * unit_bytes / kVectorBytes};
  }
  const Plan plan = MakeCombinedPlan(c, arrays.size(), length, shape);
  params.common = ParamsOf(c, plan, comm, arrays);
  const CombinedKernel kernel = WithOperation(c.operation, [&]<class Known>(Known) {
    return FindCombinedKernel<Known::value>(c, plan, shape.ranks);
  });
  kernel->Enqueue(params, stream,
                  {.grid = plan.blocks, .block = dim3(plan.threads, plan.thread_groups)});
}

// The plan of the faster kernels for one array, if they can take this one.
std::optional<Plan> PlanAlone(const Array& array, const CommShape& shape) {
  const Collective& c = array.collective;
  const int chunks = c.traits().is_chunked() ? shape.ranks : 1;
  if (c.bytes() % (chunks * GeometryOf(c).unit_bytes) != 0) return {};
  const Plan plan = MakePlan(c, shape);
  if (c.in_place && !plan.CanBeInPlace(shape.ranks)) return {};
  return plan;
}

// These calls overlap other work, which can use the SMs that they leave. A pair of ranks sends only
// half of a scattered or gathered array, and needs fewer.
CommShape WithFewerBlocks(CommShape shape, const Collective& c) {
  if (shape.ranks == 2 && c.traits().is_chunked()) {
    shape.layout.blocks = std::min<int>(shape.layout.blocks, c.traits().is_reduction ? 24 : 16);
  }
  return shape;
}

}  // namespace

void LaunchCombined(std::span<const Array> arrays, const CommShape& whole, const DeviceComm& comm,
                    Stream stream) {
  const CommShape shape = WithFewerBlocks(whole, arrays[0].collective);
  if (const auto plan = arrays.size() == 1 ? PlanAlone(arrays[0], shape) : std::nullopt) {
    return Launch(arrays[0].collective, *plan, comm, arrays[0].input, arrays[0].output, stream);
  }
  for (size_t first = 0; first < arrays.size(); first += kArraysPerLaunch) {
    const size_t count = std::min<size_t>(kArraysPerLaunch, arrays.size() - first);
    LaunchSegments(arrays.subspan(first, count), shape, comm, stream);
  }
}

}  // namespace jaxreduce::gpu
