#include "gpu/exchanges/exchanges.h"
#include "gpu/exchanges/tokens.cuh"

namespace jaxreduce::gpu {
namespace {

template <class WireFormat>
class DispatchFlow : public TokenFlow {
 public:
  using Wire = WireFormat;
  using TokenFlow::TokenFlow;

  __device__ bool Prepare() const {
    if (!CheckRouting()) return false;
    const int32_t filled = min(*call_.filled, call_.capacity);
    FillWithZeros(call_.output + filled * call_.row_bytes,
                  (call_.capacity - filled) * call_.row_bytes);
    return true;
  }

  __device__ void Poison() const {
    FillWithNan(call_.options, call_.output, call_.capacity * call_.row_bytes);
  }

  __device__ uint32_t Strips(int) const { return Longest(); }

  __device__ void Move(int p, uint32_t strip, const PeerBuffers* peers) const {
    const Part part = PartAt(strip);
    if (!Travels(p, part, rank())) return;
    Deliver(p, part,
            Strip<Wire>(plan(), part.bytes).Load(peers[p].input + Offset(part.token, part)));
  }

  __device__ void Send(int p, uint32_t strip, std::byte* packet) const {
    const Part part = PartAt(strip);
    if (!Travels(rank(), part, p)) return;
    Strip<Wire>(plan(), part.bytes).Load(call_.input + Offset(part.token, part)).Send(packet);
  }

  __device__ void Receive(int p, uint32_t strip, const std::byte* packet) const {
    const Part part = PartAt(strip);
    if (Travels(p, part, rank())) Deliver(p, part, Strip<Wire>(plan(), part.bytes).Receive(packet));
  }

 private:
  __device__ bool Travels(int source, Part part, int owner) const {
    bool any = false;
    ForEachRow(source, part.token, owner, [&](int, int32_t) { any = true; });
    return any;
  }

  __device__ void Deliver(int source, Part part, const Strip<Wire>& strip) const {
    ForEachRow(source, part.token, rank(),
               [&](int, int32_t row) { strip.Store(call_.output + Offset(row, part)); });
  }
};

}  // namespace

void LaunchDispatch(const TokenExchange& call, const CommShape& shape, const DeviceComm& comm,
                    Stream stream) {
  const int64_t rows =
      std::max<int64_t>(call.capacity / call.top_k, int64_t{call.tokens} * shape.ranks);
  const Traffic traffic{rows * call.row_bytes, std::min(shape.ranks - 1, call.top_k)};
  EnqueueTokens(FindMovingKernel<DispatchFlow>(call.options), call, traffic, shape, comm, stream);
}

}  // namespace jaxreduce::gpu
