#include <algorithm>

#include "gpu/collectives/arrays.h"
#include "gpu/collectives/kernels.h"
#include "gpu/collectives/launch.h"
#include "gpu/collectives/low_latency_segments.cuh"

namespace jaxreduce::gpu {
namespace {

template <Operation kOperation, class Format, int kRanks>
CombinedKernel FindPlainKernel(const Plan& plan) {
  using enum Algorithm;
  if (plan.protocol == Protocol::kSimple) {
    return &kKernel<CombinedTwoShot<kOperation, Plain<Format>, kRanks>>;
  }
  if constexpr (kOperation == Operation::kAllReduce) {
    if (plan.algorithm == kOneShot) {
      return &kKernel<CombinedLowLatency<kOperation, Format, kRanks, kOneShot>>;
    }
  }
  if constexpr (kOperation == Operation::kAllReduce && std::is_same_v<Format, Words>) {
    throw Error("only a sum in float32 has a low-latency kernel with two shots");
  } else {
    return &kKernel<CombinedLowLatency<kOperation, Format, kRanks, kTwoShot>>;
  }
}

CombinedKernel FindCombinedKernel(const Collective& c, const Plan& plan, int ranks) {
  if (plan.is_direct()) return FindCombinedDirectKernel(c, ranks);
  if (plan.algorithm == Algorithm::kPairwise) return FindCombinedPairwiseKernel(c);
  if (c.compression != Compression::kNone) {
    return WithOperation(c.operation, [&]<class Known>(Known) {
      return WithCodedWire(c.dtype, c.compression, []<class Wire>(Wire) -> CombinedKernel {
        return &kKernel<CombinedTwoShot<Known::value, Wire, kMaxRanks>>;
      });
    });
  }
  return WithPlainCall(c.operation, c, ranks,
                       [&]<class Known, class Format, class Ranks>(Known, Format, Ranks) {
                         return FindPlainKernel<Known::value, Format, Ranks::value>(plan);
                       });
}

void LaunchSegments(Collective c, std::span<const Array> arrays, const CommShape& shape,
                    const DeviceComm& comm, Stream stream) {
  const int unit_bytes = GeometryOf(c).unit_bytes, block_bytes = GeometryOf(c).block_bytes;
  const int chunks = c.method.algorithm == Algorithm::kOneShot ? 1 : shape.ranks;
  CombinedParams params{
      .common = {}, .is_chunked = c.traits().is_chunked(), .count = 0, .segments = {}};
  int64_t length = 0;
  for (const Array& array : arrays) {
    const int64_t bytes = array.collective.bytes();
    length += CeilDiv(bytes, chunks * block_bytes) * (block_bytes / unit_bytes);
    params.segments[params.count++] = {
        static_cast<const std::byte*>(array.input), static_cast<std::byte*>(array.output),
        params.is_chunked ? bytes / shape.ranks : bytes, length * unit_bytes / kVectorBytes};
  }
  const Plan plan = MakeGrid(c, {length * chunks, length}, arrays.size(), shape);
  if (chunks == 1 && plan.protocol != Protocol::kLowLatency) {  // only that has one shot here
    c.method = {Algorithm::kTwoShot, plan.protocol, c.method.over_pcie};
    return LaunchSegments(c, arrays, shape, comm, stream);
  }
  params.common = ParamsOf(c, plan, comm, arrays);
  const CombinedKernel kernel = FindCombinedKernel(c, plan, shape.ranks);
  kernel->Enqueue(params, stream,
                  {.grid = plan.blocks, .block = dim3(plan.threads, plan.thread_groups)});
}

// The plan of the faster kernels for one array, if they can take this one.
std::optional<Plan> PlanAlone(const Array& array, const CommShape& shape) {
  const Collective& c = array.collective;
  const int chunks = c.traits().is_chunked() ? shape.ranks : 1;
  if (c.bytes() % (chunks * GeometryOf(c).block_bytes) != 0) return {};
  const Plan plan = MakePlan(c, shape);
  if (c.in_place && !plan.CanBeInPlace(shape.ranks)) return {};
  return plan;
}

}  // namespace

void LaunchArrays(std::span<const Array> arrays, const CommShape& shape, const DeviceComm& comm,
                  Stream stream) {
  if (const auto plan = arrays.size() == 1 ? PlanAlone(arrays[0], shape) : std::nullopt) {
    return Launch(arrays[0].collective, *plan, comm, arrays[0].input, arrays[0].output, stream);
  }
  for (size_t first = 0; first < arrays.size(); first += kArraysPerLaunch) {
    const size_t count = std::min<size_t>(kArraysPerLaunch, arrays.size() - first);
    LaunchSegments(arrays[0].collective, arrays.subspan(first, count), shape, comm, stream);
  }
}

}  // namespace jaxreduce::gpu
