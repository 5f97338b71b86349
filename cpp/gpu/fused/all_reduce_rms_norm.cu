#include "gpu/collectives/launch.h"
#include "gpu/fused/all_reduce_rms_norm.h"
#include "gpu/fused/rms_norm_epilogue.cuh"
#include "gpu/fused/sum_of_rows.cuh"
#include "platform/launch.h"

namespace jaxreduce::gpu {
namespace {

using NormKernel = const Kernel<NormParams>*;

constexpr int kEpilogueDepth = kMaxNormRowBytes / kVectorBytes / kMaxThreads;

template <class Format, int kRanks>
__global__ void __launch_bounds__(LowLatencyProtocol<kRanks>::kThreads, 1)
    LowLatencyNorm(const __grid_constant__ NormParams params) {
  constexpr int kThreads = LowLatencyProtocol<kRanks>::kThreads;
  __shared__ Vector sums[kMaxFusedVectors];
  LowLatencyProtocol<kRanks> protocol(params.comm);
  NormEpilogue<Format, (kMaxFusedVectors + kThreads - 1) / kThreads> epilogue(params);
  const int ranks = params.comm.ranks;
  SumRows(protocol, ranks, params.two_shot, epilogue.size(),
          static_cast<const Vector*>(params.input) + epilogue.first(), sums,
          [&](const auto& vectors) { return SumInOrder<Format>(vectors, ranks, {}); });
  epilogue.Run([&](int i) { return sums[i]; });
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
