// A combined call on the low-latency protocol.
#pragma once

#include "gpu/collectives/low_latency.cuh"
#include "gpu/collectives/staged_segments.cuh"

namespace jaxreduce::gpu {

// It searches once. Only a vector at an array's end or at an odd address takes the slow way.
class VectorsOfSegments {
 public:
  __device__ VectorsOfSegments(const CombinedParams& params, uint32_t i)
      : params_(params), first_(Locate(params, 0, i)) {}

  __device__ Vector Load(int p, bool exists) const {
    if (!exists) return {};
    const std::byte* source = first_.segment->input + Offset(p);
    return IsWhole(p, source) ? LoadOperand(source, 0) : LoadPart(source, Rest(p));
  }

  __device__ void Store(int p, Vector vector) const {
    std::byte* target = first_.segment->output + Offset(p);
    IsWhole(p, target) ? StoreOperand(target, 0, vector) : StorePart(target, Rest(p), vector);
  }

 private:
  __device__ int64_t Offset(int p) const { return first_.offset + p * first_.stride; }

  __device__ int64_t Rest(int p) const {
    return first_.segment->bytes - Offset(params_.is_chunked ? 0 : p);
  }

  __device__ bool IsWhole(int p, const std::byte* address) const {
    return Rest(p) >= kVectorBytes && IsAligned(address);
  }

  const CombinedParams& params_;
  const Place first_;
};

template <Operation kOperation, class Format, int kRanks, Algorithm kAlgorithm>
__global__ void __launch_bounds__(LowLatencyProtocol<kRanks>::kThreads, 1)
    CombinedLowLatency(const __grid_constant__ CombinedParams params) {
  using Own = Steps<kOperation, kAlgorithm>;
  if (!RunInOneRound<Own, Format, kRanks, VectorsOfSegments>(params, params.common)) [[unlikely]] {
    PoisonSegments(params, Own::kGathers ? params.common.comm.ranks : 1, 1);
  }
}

}  // namespace jaxreduce::gpu
