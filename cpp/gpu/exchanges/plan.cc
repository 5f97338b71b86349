#include "gpu/exchanges/plan.h"

#include <algorithm>
#include <bit>

#include "gpu/collectives/params.h"

namespace jaxreduce::gpu {

StripPlan PlanStrips(const ExchangeOptions& options, Traffic traffic, const CommShape& comm) {
  constexpr int kWarps = kExchangeThreads / kWarp;
  const Geometry geometry = GeometryOf(options.compression, options.dtype);
  const int max_blocks = StagingBlocks(options, comm);
  const int shares = traffic.interleaved ? traffic.interleaved : comm.ranks;
  const int64_t room = RoundDown(comm.layout.simple_buffer_bytes / shares, kLineBytes);
  auto packet_bytes = [&](int strip) {
    return RoundUp(strip / geometry.unit_bytes * geometry.packet_bytes, kVectorBytes);
  };

  int strip =
      kWarp * geometry.unit_bytes * (options.compression == Compression::kNone ? kStripDepth : 1);
  while (strip > kWarp * geometry.unit_bytes && traffic.bytes < strip * max_blocks * kWarps) {
    strip /= 2;  // so that more warps have work
  }
  while (packet_bytes(strip) > room) {
    if ((strip /= 2) < std::max(kLineBytes, geometry.block_bytes)) {
      throw Error("JAXREDUCE_WORKSPACE_BYTES is too small for ", shares, " experts a token");
    }
  }

  StripPlan plan{};
  plan.blocks = std::clamp<int64_t>(CeilDiv(traffic.bytes, strip * kWarps / 2), 1, max_blocks);
  plan.strip_shift = std::countr_zero<unsigned>(strip);
  plan.packet_bytes = packet_bytes(strip);
  plan.tile = std::min(
      room / plan.packet_bytes,
      CeilDiv(InFlight(options.method), plan.blocks * traffic.fan_out * plan.packet_bytes));
  plan.item_bytes = plan.packet_bytes * std::max(traffic.interleaved, 1);
  plan.slot_bytes = traffic.interleaved ? 0 : plan.tile * plan.item_bytes;
  plan.is_direct = IsDirect(options.method, comm);
  plan.is_pairwise = options.method.algorithm == Algorithm::kPairwise;
  return plan;
}

std::optional<LowLatencyShape> PlanLowLatency(const DenseExchange& call, const CommShape& comm) {
  if (call.bytes % kVectorBytes != 0) return {};
  return FitLowLatency(call.options.method, call.bytes / kVectorBytes, comm);
}

StripPlan PlanStrips(const DenseExchange& call, const CommShape& comm) {
  StripPlan plan = PlanStrips(call.options, {call.bytes * call.fan_out, call.fan_out}, comm);
  plan.is_direct &= call.bytes % kVectorBytes == 0;  // only an aligned chunk can be lent
  return plan;
}

}  // namespace jaxreduce::gpu
