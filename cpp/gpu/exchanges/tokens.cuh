// What the Flows of a dispatch and a combine share. A stream has a position for every strip of a
// rank's tokens, and only those that are routed between its two ranks are sent. All ranks have the
// whole table of places, so they need no round to agree on that.
#pragma once

#include "core/experts.h"
#include "gpu/exchanges/kernel.cuh"

namespace jaxreduce::gpu {

class TokenFlow {
 public:
  using Call = TokenExchange;

  // The direct protocol pulls, so that a token crosses once to a rank, and is summed where it is.
  static constexpr bool kWritesToPeers = false;

  __device__ explicit TokenFlow(const ExchangeParams<Call>& params)
      : params_(params), call_(params.call) {}

  __device__ PeerBuffers BuffersFor(int) const { return {call_.input, call_.output}; }
  __device__ uint32_t Longest() const { return call_.tokens * plan().StripsIn(call_.row_bytes); }

 protected:
  struct Part {
    int32_t token;
    int64_t at;  // in a row
    uint32_t bytes;
  };

  __device__ Part PartAt(uint32_t strip) const {
    const uint32_t in_a_row = plan().StripsIn(call_.row_bytes);
    const auto [at, bytes] = plan().Locate(strip % in_a_row, call_.row_bytes);
    return {static_cast<int32_t>(strip / in_a_row), at, bytes};
  }

  __device__ int64_t Offset(int32_t row, Part part) const {
    return row * call_.row_bytes + part.at;
  }

  // Calls visit(k, row) for each choice of a token of rank `source` that has a row on rank `owner`.
  template <class Visit>
  __device__ void ForEachRow(int source, int32_t token, int owner, Visit visit) const {
    const int32_t* places = call_.PlacesOf(source, token);
    for (int first = 0; first < call_.top_k; first += kWarp) {
      const int k = first + Lane();
      const uint32_t row = k < call_.top_k ? places[k] - owner * call_.capacity : kNowhere;
      for (uint32_t lanes = WarpVotes(row < static_cast<uint32_t>(call_.capacity)); lanes;
           lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1;
        visit(first + lane, __shfl_sync(~0u, row, lane));
      }
    }
  }

  __device__ bool CheckRouting() const {
    const int32_t filled = *call_.filled;
    if (filled < 0 && threadIdx.x == 0) Fail(params_.comm, Cause::kNoSuchExpert, ~filled);
    return filled >= 0;
  }

  __device__ const StripPlan& plan() const { return params_.plan; }
  __device__ int rank() const { return params_.comm.rank; }

  const ExchangeParams<Call>& params_;
  const Call& call_;
};

inline void EnqueueTokens(ExchangeKernel<TokenExchange> kernel, const TokenExchange& call,
                          Traffic traffic, const CommShape& shape, const DeviceComm& comm,
                          Stream stream) {
  RequireAligned(call.input, call.output);
  if (call.row_bytes % kVectorBytes) {
    throw Error("a row of ", call.row_bytes, " bytes is not whole vectors");
  }
  const void* const lent[] = {call.input};
  EnqueueExchange(kernel, call, PlanStrips(call.options, traffic, shape), lent, shape, comm,
                  stream);
}

}  // namespace jaxreduce::gpu
