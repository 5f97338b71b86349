// What suits each kind of link. A `Call` has an `algorithm` and a `compression`.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "core/collective.h"
#include "gpu/comm/shape.h"

namespace jaxreduce::gpu {

inline constexpr int64_t kKiB = 1 << 10;
inline constexpr int64_t kMiB = 1 << 20;

inline constexpr int64_t kLeastInFlight = 2 * kMiB;  // from each rank, for NVLink to stay busy

template <class Call>
bool IsPairwise(const Call& call) {
  return call.algorithm == Algorithm::kPairwise && call.compression == Compression::kNone;
}

// Whether a call that does not take the low-latency protocol takes the direct one. A codec needs
// somewhere to put its codes.
template <class Call>
bool PrefersDirect(const Call& call, const CommShape& comm) {
  if (comm.direct_gpus.none() || call.compression != Compression::kNone || IsPairwise(call)) {
    return false;
  }
  return call.algorithm == Algorithm::kDirect ||
         (call.algorithm != Algorithm::kTwoShot && comm.has_fast_reads);
}

// A few SMs fill PCIe. A codec's arithmetic needs more.
template <class Call>
int StagingBlocks(const Call& call, const CommShape& comm) {
  const bool on_pcie = comm.link == Link::kHost || IsPairwise(call);
  using enum Compression;
  const int enough = call.compression == kNone ? 8 : call.compression == kQ4x ? 32 : 16;
  return on_pcie ? std::min(enough, comm.layout.blocks) : comm.layout.blocks;
}

// What a rank sends before it waits. More is better until the buffers of all the ranks on a GPU
// overflow its L2 cache. PCIe is full with far less, and short rounds use both directions sooner.
inline int64_t InFlight(const CommShape& comm) {
  if (comm.link == Link::kHost) return (comm.ranks_per_gpu <= 2 ? 512 : 256) * kKiB;
  return comm.link == Link::kPeer || comm.ranks == 2 ? 2 * kLeastInFlight : kLeastInFlight;
}

// Emptying its slots adds to the low-latency protocol's writes. If a rank sends more than this,
// that costs more than a fence.
inline int64_t LowLatencyLimit(const CommShape& comm) {
  return comm.link == Link::kHost ? 64 * kKiB : 800 * kKiB;
}

struct LowLatencyShape {
  int blocks;
  int threads;
  int tile;  // the vectors that a block sends to a peer
};

// For `length` vectors to each of `peers`, if that is little enough. The time is all latency, so it
// uses as many blocks as can have four warps of work each, and one more warp for the signals.
inline std::optional<LowLatencyShape> FitLowLatency(int64_t length, int peers,
                                                    const CommShape& comm) {
  const int max_blocks = comm.layout.low_latency_blocks;
  const int max_threads = LowLatencyThreads(comm.ranks);
  if (length > max_blocks * max_threads) return {};
  if (length * kVectorBytes * peers > LowLatencyLimit(comm)) return {};
  const int tile =
      RoundUp(std::max(CeilDiv(length, max_blocks), std::min<int64_t>(length, 4 * kWarp)), kWarp);
  return LowLatencyShape{static_cast<int>(CeilDiv(length, tile)),
                         std::min(tile + kWarp, max_threads), tile};
}

}  // namespace jaxreduce::gpu
