#include "gpu/collectives/launch.h"
#include "gpu/fused/all_reduce_rms_norm.h"
#include "gpu/fused/rms_norm_epilogue.cuh"
#include "gpu/protocol/low_latency.cuh"
#include "platform/launch.h"

namespace jaxreduce::gpu {
namespace {

using NormKernel = void (*)(NormCall);

constexpr int kEpilogueDepth = kMaxNormRowBytes / kVectorBytes / kMaxThreads;

// Each block all-reduces whole rows into its shared memory, so the norm needs no other block.
template <class Format, int kRanks>
__global__ void __launch_bounds__(EagerLink<kRanks>::kThreads, 1)
    EagerNorm(const __grid_constant__ NormCall call) {
  constexpr int kThreads = EagerLink<kRanks>::kThreads;
  __shared__ Vector sums[kMaxFusedVectors];
  EagerLink<kRanks> link(call.endpoint);
  NormEpilogue<Format, (kMaxFusedVectors + kThreads - 1) / kThreads> epilogue(call);
  const int ranks = call.endpoint.ranks, size = epilogue.size();
  const int piece = call.two_shot ? (size + ranks - 1) / ranks : size;
  const bool active = static_cast<int>(threadIdx.x) < piece;
  // In one-shot, every rank's piece is the whole.
  auto at = [&](int p) -> int { return (call.two_shot ? p * piece : 0) + threadIdx.x; };
  auto exists = [&](int p) { return active && InGroup<kRanks>(p, ranks) && at(p) < size; };

  Vector vectors[kRanks] = {};
  JR_UNROLL for (int p = 0; p < kRanks; ++p) {
    if (exists(p)) vectors[p] = static_cast<const Vector*>(call.input)[epilogue.first() + at(p)];
  }
  if (link.Open() && active) {
    link.Exchange(0, vectors);
    const Vector sum = SumInOrder<Format>(vectors, ranks, {});
    if (call.two_shot) {
      JR_UNROLL for (Vector& vector : vectors) vector = sum;
      link.Exchange(1, vectors);
      JR_UNROLL for (int p = 0; p < kRanks; ++p) {
        if (exists(p)) sums[at(p)] = vectors[p];
      }
    } else {
      sums[threadIdx.x] = sum;
    }
  }
  const bool ok = link.Close();  // also the barrier between writing and reading `sums`
  epilogue.Run([&](int i) { return ok ? sums[i] : Vector{~0u, ~0u, ~0u, ~0u}; });
}

// For sums that an earlier kernel left in `total`.
template <class Format>
__global__ void __launch_bounds__(kMaxThreads) NormAlone(const __grid_constant__ NormCall call) {
  NormEpilogue<Format, kEpilogueDepth> epilogue(call);
  epilogue.Run([&](int i) { return static_cast<const Vector*>(call.total)[epilogue.first() + i]; });
}

NormKernel FusedKernel(Dtype dtype, int ranks) {
  return Specialize(dtype, ranks, []<class Format, class Ranks>(Format, Ranks) -> NormKernel {
    return EagerNorm<Format, Ranks::value>;
  });
}

NormKernel EpilogueKernel(Dtype dtype) {
  return WithFormat(dtype, []<class Format>(Format) -> NormKernel { return NormAlone<Format>; });
}

}  // namespace

void LoadNorms(int ranks) {
  for (Dtype dtype : kFloatDtypes) {
    Load(FusedKernel(dtype, ranks));
    Load(EpilogueKernel(dtype));
  }
}

void LaunchAllReduceNorm(const Collective& collective, const Norm& norm, const Group& group,
                         const Endpoint& endpoint, const void* input, void* total,
                         const NormBuffers& buffers, cudaStream_t stream) {
  RequireAligned(input, total, buffers.residual, buffers.weight, buffers.normed);
  const int row_bytes = norm.stride * SizeOf(collective.dtype);
  if (row_bytes % kVectorBytes) throw Error("a row of ", row_bytes, " bytes is not whole vectors");
  const int row_vectors = row_bytes / kVectorBytes;
  NormCall call{norm, buffers, input, total, 1, false, endpoint};
  if (const auto plan = MakeFusedPlan(collective, norm.rows, row_vectors, group)) {
    call.rows = plan->rows;
    call.two_shot = plan->algorithm == Algorithm::kTwoShot;
    return Enqueue(FusedKernel(collective.dtype, group.ranks()), call, stream,
                   {plan->blocks, dim3(plan->threads)});
  }
  Launch(collective, MakePlan(collective, group), endpoint, input, total, stream);
  const int threads = RoundUp(CeilDiv(row_vectors, kEpilogueDepth), kWarp);
  Enqueue(EpilogueKernel(collective.dtype), call, stream,
          {static_cast<int>(norm.rows), dim3(threads)});
}

}  // namespace jaxreduce::gpu
