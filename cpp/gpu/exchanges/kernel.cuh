// The kernel of every exchange. A rank has a stream of strips for each rank, itself included. Warps
// take strips in turn, so they share the bytes evenly however those are divided among the streams.
//
// A Flow says what the streams hold. It has these members:
//
//   Call, Wire       the description of the call, and the wire format
//   Prepare()        whether the call can go on. If not, the group has failed.
//   Poison()         fills the result with NaN
//
// On the direct protocol:
//
//   kWritesToPeers   or else it reads from them
//   BuffersFor(p)    the buffers that rank p may use
//   Strips(p)        how many strips this rank moves to or from rank p
//   Move(p, strip, peers)
//
// On the Simple protocol:
//
//   Longest()        the strips in the longest stream of any rank
//   Send(p, strip, packet), Receive(p, strip, packet)    which do nothing past a stream's end
#pragma once

#include "gpu/comm/lending.h"
#include "gpu/exchanges/strip.cuh"
#include "gpu/protocol/direct.cuh"
#include "gpu/protocol/simple.cuh"
#include "platform/launch.h"

namespace jaxreduce::gpu {

template <class Call>
struct ExchangeParams {
  Call call;
  StripPlan plan;
  bool lends;
  DeviceComm comm;
};

// Hands out the strips of one stream after another. Each rank begins with the rank after it, so
// that they don't all send to the same one.
class Turns {
 public:
  __device__ Turns(const DeviceComm& comm, uint32_t warp, uint32_t warps)
      : comm_(comm), warps_(warps), next_(warp) {}

  // For steps 1 to W. The last peer is this rank itself.
  __device__ int Peer(int step) const {
    const int peer = comm_.rank + step;
    return peer < comm_.ranks ? peer : peer - comm_.ranks;
  }

  template <class Visit>
  __device__ void Take(uint32_t strips, Visit visit) {
    _Pragma("unroll 1") for (; next_ < strips; next_ += warps_) visit(next_);
    next_ -= strips;
  }

 private:
  const DeviceComm& comm_;
  const uint32_t warps_;
  uint32_t next_;
};

template <class Flow>
__device__ bool TryFlowDirectly(const ExchangeParams<typename Flow::Call>& params,
                                const Flow& flow) {
  auto work = [&](const auto& protocol) {
    Jitter();
    Turns turns(params.comm, threadIdx.x / kWarp * gridDim.x + blockIdx.x,
                gridDim.x * blockDim.x / kWarp);
    _Pragma("unroll 1") for (int step = 1; step <= params.comm.ranks; ++step) {
      const int p = turns.Peer(step);
      turns.Take(flow.Strips(p), [&](uint32_t strip) { flow.Move(p, strip, protocol.Of(0)); });
    }
    return true;
  };
  return TryDirectly<Flow::kWritesToPeers, kMaxRanks, 1>(
      params.comm, params.lends, 1, [&](int, int p) { return flow.BuffersFor(p); }, work,
      [&] { flow.Poison(); });
}

// In a round, a block moves the same stretch of every stream. False if the group has failed.
template <class Flow>
__device__ bool StageFlow(const ExchangeParams<typename Flow::Call>& params, const Flow& flow) {
  const StripPlan& plan = params.plan;
  const int ranks = params.comm.ranks;
  SimpleProtocol protocol(params.comm, plan.slot_bytes);
  if (!protocol.Open()) return false;
  const uint32_t longest = flow.Longest(),
                 tile = min(plan.tile, (longest + gridDim.x - 1) / gridDim.x);
  Turns turns(params.comm, threadIdx.x / kWarp, blockDim.x / kWarp);
  for (uint32_t first = blockIdx.x * tile; first < longest; first += gridDim.x * tile) {
    const uint32_t size = min(tile, longest - first);
    _Pragma("unroll 1") for (int step = 1; step <= ranks; ++step) {
      const int p = turns.Peer(step);
      turns.Take(
          size, [&](uint32_t i) { flow.Send(p, first + i, protocol.To(p) + i * plan.item_bytes); });
      if (plan.is_pairwise && step < ranks - 1 && !protocol.Pause()) return false;
    }
    if (!protocol.Exchange()) return false;
    _Pragma("unroll 1") for (int step = 1; step <= ranks; ++step) {
      const int p = turns.Peer(step);
      turns.Take(size, [&](uint32_t i) {
        flow.Receive(p, first + i, protocol.FromAny(p) + i * plan.item_bytes);
      });
    }
  }
  protocol.Close();
  return true;
}

template <class Flow>
__global__ void __launch_bounds__(kExchangeThreads, 1)
    Exchange(const __grid_constant__ ExchangeParams<typename Flow::Call> params) {
  Flow flow(params);
  if (!flow.Prepare()) return flow.Poison();
  if constexpr (!Flow::Wire::kIsCoded) {
    if (params.plan.is_direct && TryFlowDirectly(params, flow)) return;
  }
  if (!StageFlow(params, flow)) flow.Poison();
}

template <class Call>
using ExchangeKernel = const Kernel<ExchangeParams<Call>>*;

// For a Flow that adds nothing, so that the kernel of one format moves the bytes of any dtype.
template <template <class Wire> class Flow, class Call = typename Flow<Plain<Float32>>::Call>
ExchangeKernel<Call> FindMovingKernel(const ExchangeOptions& options) {
  if (options.compression == Compression::kNone) return &kKernel<Exchange<Flow<Plain<Float32>>>>;
  return WithCodedWire(
      options.dtype, options.compression,
      []<class Wire>(Wire) -> ExchangeKernel<Call> { return &kKernel<Exchange<Flow<Wire>>>; });
}

// `lent` are the buffers that the peers would use on the direct protocol.
template <class Call>
void EnqueueExchange(ExchangeKernel<Call> kernel, const Call& call, const StripPlan& plan,
                     std::span<const void* const> lent, const CommShape& shape,
                     const DeviceComm& comm, Stream stream) {
  kernel->Enqueue({call, plan, plan.is_direct && Lends(shape.direct_gpus, lent), comm}, stream,
                  {.grid = plan.blocks, .block = kExchangeThreads});
}

}  // namespace jaxreduce::gpu
