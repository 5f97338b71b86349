// All-to-all and permute.
#include <vector>

#include "gpu/collectives/kernels.h"
#include "gpu/exchanges/exchanges.h"
#include "gpu/exchanges/slices.cuh"
#include "gpu/protocol/low_latency.cuh"

namespace jaxreduce::gpu {
namespace {

__device__ __noinline__ void PoisonChunks(const DenseExchange& call) {
  for (std::byte* chunk : call.incoming) {
    if (chunk) FillWithNan(call.options, chunk, call.bytes);
  }
  if (call.blank) FillWithNan(call.options, call.blank, call.bytes);
}

// Each stream is one chunk, or empty.
class DenseSlices {
 public:
  using Call = DenseExchange;

  static constexpr bool kWritesToPeers = false;  // which saves the fence at the end

  __device__ explicit DenseSlices(const ExchangeParams<Call>& params)
      : params_(params), call_(params.call) {}

  __device__ bool Prepare() const {
    if (call_.blank) FillWithZeros(call_.blank, call_.bytes);
    return true;
  }

  __device__ void Poison() const { PoisonChunks(call_); }

  // A null address cannot be announced, so the workspace stands in for what no peer uses.
  __device__ PeerBuffers BuffersFor(int p) const {
    std::byte* unused = params_.comm.own_workspace;
    return {call_.outgoing[p] ? call_.outgoing[p] : unused, unused};
  }

  __device__ uint32_t Longest() const { return plan().StripsIn(call_.bytes); }
  __device__ uint32_t StripsTo(int p) const { return call_.outgoing[p] ? Longest() : 0; }
  __device__ uint32_t StripsFrom(int p) const { return call_.incoming[p] ? Longest() : 0; }

  __device__ Outgoing Out(int p, uint32_t strip) const {
    const auto [at, bytes] = plan().Locate(strip, call_.bytes);
    return {call_.outgoing[p] + at, bytes};
  }

  __device__ Incoming In(int p, uint32_t strip) const {
    const auto [at, bytes] = plan().Locate(strip, call_.bytes);
    return {call_.incoming[p] + at, bytes};
  }

  __device__ Crossing Lent(int p, uint32_t strip, PeerBuffers peer) const {
    const auto [at, bytes] = plan().Locate(strip, call_.bytes);
    return {call_.incoming[p] + at, peer.input + at, bytes};
  }

  __device__ const StripPlan& plan() const { return params_.plan; }

 private:
  const ExchangeParams<Call>& params_;
  const Call& call_;
};

template <class Wire>
using DenseFlow = SliceFlow<DenseSlices, Wire>;

struct LowLatencyParams {
  DenseExchange call;
  uint32_t tile;
  DeviceComm comm;
};

template <int kRanks>
__global__ void __launch_bounds__(LowLatencyProtocol<kRanks>::kThreads, 1)
    LowLatencyDense(const __grid_constant__ LowLatencyParams params) {
  const DenseExchange& call = params.call;
  LowLatencyProtocol<kRanks> protocol(params.comm);
  const uint32_t i = blockIdx.x * params.tile + threadIdx.x;
  const bool active = threadIdx.x < params.tile && i * kVectorBytes < call.bytes;
  Vector vectors[kRanks] = {};
  uint32_t to = 0, from = 0;
  JR_UNROLL for (int p = 0; p < kRanks; ++p) {
    if (active && call.outgoing[p]) {
      vectors[p] = reinterpret_cast<const Vector*>(call.outgoing[p])[i];
    }
    to |= (call.outgoing[p] != nullptr) << p;
    from |= (call.incoming[p] != nullptr) << p;
  }
  if (protocol.Open() && active) {
    protocol.ExchangeExactly(vectors, to, from);
    JR_UNROLL for (int p = 0; p < kRanks; ++p) {
      if (call.incoming[p]) reinterpret_cast<Vector*>(call.incoming[p])[i] = vectors[p];
    }
    if (call.blank) reinterpret_cast<Vector*>(call.blank)[i] = {};
  }
  if (!protocol.Close()) [[unlikely]]
    PoisonChunks(call);
}

}  // namespace

void LaunchDense(const DenseExchange& call, const CommShape& shape, const DeviceComm& comm,
                 Stream stream) {
  std::vector<const void*> lent;
  for (int p = 0; p < shape.ranks; ++p) {
    if (call.bytes % kVectorBytes == 0) {
      RequireAligned(call.outgoing[p], call.incoming[p], call.blank);
    }
    if (call.outgoing[p]) lent.push_back(call.outgoing[p]);
  }
  if (const auto small = PlanLowLatency(call, shape)) {
    return WithUnrolledRanks(shape.ranks, [&]<class Ranks>(Ranks) {
      kKernel<LowLatencyDense<Ranks::value>>.Enqueue(
          {call, static_cast<uint32_t>(small->tile), comm}, stream,
          {small->blocks, dim3(small->threads)});
    });
  }
  EnqueueExchange(FindMovingKernel<DenseFlow>(call.options), call, PlanStrips(call, shape), lent,
                  shape, comm, stream);
}

}  // namespace jaxreduce::gpu
