#include "gpu/collectives/launch.h"
#include "gpu/fused/all_reduce_rms_norm.h"
#include "gpu/fused/rms_norm_epilogue.cuh"
#include "gpu/protocol/low_latency.cuh"
#include "platform/launch.h"

namespace jaxreduce::gpu {
namespace {

using NormKernel = const Kernel<NormParams>*;

constexpr int kEpilogueDepth = kMaxNormRowBytes / kVectorBytes / kMaxThreads;

// Each block all-reduces whole rows into its shared memory, so the norm needs no other block.
template <class Format, int kRanks>
__global__ void __launch_bounds__(LowLatencyProtocol<kRanks>::kThreads, 1)
    LowLatencyNorm(const __grid_constant__ NormParams params) {
  constexpr int kThreads = LowLatencyProtocol<kRanks>::kThreads;
  __shared__ Vector sums[kMaxFusedVectors];
  LowLatencyProtocol<kRanks> protocol(params.comm);
  NormEpilogue<Format, (kMaxFusedVectors + kThreads - 1) / kThreads> epilogue(params);
  const int ranks = params.comm.ranks, size = epilogue.size();
  const int chunk = params.two_shot ? (size + ranks - 1) / ranks : size;
  const bool active = static_cast<int>(threadIdx.x) < chunk;
  // In one-shot, every rank's chunk is the whole.
  auto at = [&](int p) -> int { return (params.two_shot ? p * chunk : 0) + threadIdx.x; };
  auto exists = [&](int p) { return active && InGroup<kRanks>(p, ranks) && at(p) < size; };

  Vector vectors[kRanks] = {};
  JR_UNROLL for (int p = 0; p < kRanks; ++p) {
    if (exists(p)) vectors[p] = static_cast<const Vector*>(params.input)[epilogue.first() + at(p)];
  }
  if (protocol.Open() && active) {
    protocol.Exchange(0, vectors);
    const Vector sum = SumInOrder<Format>(vectors, ranks, {});
    if (params.two_shot) {
      JR_UNROLL for (Vector& vector : vectors) vector = sum;
      protocol.Exchange(1, vectors);
      JR_UNROLL for (int p = 0; p < kRanks; ++p) {
        if (exists(p)) sums[at(p)] = vectors[p];
      }
    } else {
      sums[threadIdx.x] = sum;
    }
  }
  const bool ok = protocol.Close();  // also the barrier between writing and reading `sums`
  epilogue.Run([&](int i) { return ok ? sums[i] : Vector{~0u, ~0u, ~0u, ~0u}; });
}

// For sums that an earlier kernel left in `total`.
template <class Format>
__global__ void __launch_bounds__(kMaxThreads)
    NormAlone(const __grid_constant__ NormParams params) {
  NormEpilogue<Format, kEpilogueDepth> epilogue(params);
  epilogue.Run(
      [&](int i) { return static_cast<const Vector*>(params.total)[epilogue.first() + i]; });
}

NormKernel FusedKernel(Dtype dtype, int ranks) {
  return WithFormat(dtype, [&]<class Format>(Format) {
    return WithUnrolledRanks(ranks, []<class Ranks>(Ranks) -> NormKernel {
      return &kKernel<LowLatencyNorm<Format, Ranks::value>>;
    });
  });
}

NormKernel EpilogueKernel(Dtype dtype) {
  return WithFormat(dtype,
                    []<class Format>(Format) -> NormKernel { return &kKernel<NormAlone<Format>>; });
}

}  // namespace

void LaunchAllReduceNorm(const Collective& collective, const Norm& norm, const CommShape& comm,
                         const DeviceComm& device_comm, const void* input, void* total,
                         const NormBuffers& buffers, Stream stream) {
  RequireAligned(input, total, buffers.residual, buffers.weight, buffers.normed);
  const int row_bytes = norm.stride * SizeOf(collective.dtype);
  if (row_bytes % kVectorBytes) throw Error("a row of ", row_bytes, " bytes is not whole vectors");
  const int row_vectors = row_bytes / kVectorBytes;
  NormParams params{norm, buffers, input, total, 1, false, device_comm};
  if (const auto plan = MakeFusedPlan(collective, norm.rows, row_vectors, comm)) {
    params.rows = plan->rows;
    params.two_shot = collective.method.algorithm == Algorithm::kTwoShot;
    return FusedKernel(collective.dtype, comm.ranks)
        ->Enqueue(params, stream, {plan->blocks, dim3(plan->threads)});
  }
  Launch(collective, MakePlan(collective, comm), device_comm, input, total, stream);
  const int threads = RoundUp(CeilDiv(row_vectors, kEpilogueDepth), kWarp);
  EpilogueKernel(collective.dtype)
      ->Enqueue(params, stream, {static_cast<int>(norm.rows), dim3(threads)});
}

}  // namespace jaxreduce::gpu
