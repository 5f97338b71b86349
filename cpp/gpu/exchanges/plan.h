// Finds the grid for an exchange's method. Every rank computes the same plan.
#pragma once

#include <cstdint>
#include <optional>

#include "core/exchange.h"
#include "gpu/collectives/link.h"

namespace jaxreduce::gpu {

inline constexpr int kExchangeThreads = 512;
inline constexpr int kStripDepth = 8;  // a lane's vectors; of a compressed strip it has one unit

struct Stretch {
  int64_t at;
  uint32_t bytes;
};

// A strip is what a warp moves at once: consecutive bytes of one chunk, slice or row.
struct StripPlan {
  int blocks;
  int strip_shift;
  uint32_t packet_bytes;  // of an encoded strip
  uint32_t item_bytes;    // from one strip of a stream to the next, in a workspace
  uint32_t slot_bytes;    // from one sender's stream to the next, in a workspace
  uint32_t tile;          // the most strips of a stream in a block's round
  bool is_direct;
  bool is_pairwise;

  JR_INLINE uint32_t strip_bytes() const { return 1u << strip_shift; }
  JR_INLINE uint32_t StripsIn(int64_t bytes) const {
    return (bytes + strip_bytes() - 1) >> strip_shift;
  }

  // Where a strip lies among `bytes` consecutive bytes.
  JR_INLINE Stretch Locate(uint32_t strip, int64_t bytes) const {
    const int64_t at = int64_t{strip} << strip_shift;
    return {at, bytes - at < strip_bytes() ? static_cast<uint32_t>(bytes - at) : strip_bytes()};
  }
};

struct Traffic {
  int64_t bytes;  // about what a rank moves
  int fan_out;    // about how many packets it sends for each position in the streams
  // If not 0, the senders fill one stream together, with this many packets at each position.
  int interleaved = 0;
};

StripPlan PlanStrips(const ExchangeOptions& options, Traffic traffic, const CommShape& comm);

// A dense exchange has one of these two.
std::optional<LowLatencyShape> PlanLowLatency(const DenseExchange& call, const CommShape& comm);
StripPlan PlanStrips(const DenseExchange& call, const CommShape& comm);

}  // namespace jaxreduce::gpu
