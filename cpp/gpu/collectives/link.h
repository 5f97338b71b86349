// The grids that suit each kind of link. A `Call` has a `method` and a `compression`.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "core/collective.h"
#include "gpu/comm/shape.h"

namespace jaxreduce::gpu {

inline constexpr int64_t kLeastInFlight = 2 << 20;  // bytes from each rank, for NVLink to stay busy

// What a rank sends before it waits. PCIe is full with far less than NVLink, and short rounds use
// both of its directions sooner.
inline int64_t InFlight(Method method) { return method.over_pcie ? 512 << 10 : 2 * kLeastInFlight; }

// A stored program can be loaded where its peers may not touch its buffers. It then stages.
inline bool IsDirect(Method method, const CommShape& comm) {
  return method.protocol == Protocol::kDirect && comm.direct_gpus.any();
}

// A few SMs fill PCIe. A codec's arithmetic needs more.
template <class Call>
int StagingBlocks(const Call& call, const CommShape& comm) {
  using enum Compression;
  const int enough = call.compression == kNone ? 8 : call.compression == kQ4x ? 32 : 16;
  return call.method.over_pcie ? std::min(enough, comm.layout.blocks) : comm.layout.blocks;
}

struct LowLatencyShape {
  int blocks;
  int threads;
  int tile;  // the vectors that a block sends to a peer
};

// For `length` vectors to each peer. None if the method has another protocol, or the workspace is
// smaller than it was planned for. The time is all latency, so it uses as many blocks as can have
// four warps of work each, and one more warp for the signals.
inline std::optional<LowLatencyShape> FitLowLatency(Method method, int64_t length,
                                                    const CommShape& comm) {
  const int max_blocks = comm.layout.low_latency_blocks;
  const int max_threads = LowLatencyThreads(comm.ranks);
  if (method.protocol != Protocol::kLowLatency || length > max_blocks * max_threads) return {};
  const int tile =
      RoundUp(std::max(CeilDiv(length, max_blocks), std::min<int64_t>(length, 4 * kWarp)), kWarp);
  return LowLatencyShape{static_cast<int>(CeilDiv(length, tile)),
                         std::min(tile + kWarp, max_threads), tile};
}

}  // namespace jaxreduce::gpu
