// A kernel's one argument.
#pragma once

#include <cstdint>

#include "core/codecs/block_int.h"
#include "core/collective.h"
#include "core/tile_scheduler.h"
#include "gpu/comm/workspace.h"
#include "gpu/protocol/progress.h"

namespace jaxreduce::gpu {

// A unit is what one thread handles at a time: a vector, or a block if the call is compressed.
struct Geometry {
  int unit_bytes;
  int packet_bytes;  // a unit on the link
  int threads;       // the most in a block; quantizing takes more registers
};

constexpr Geometry GeometryOf(Compression compression, int value_bytes) {
  if (compression == Compression::kNone) return {kVectorBytes, kVectorBytes, kMaxThreads};
  return {kBlockValues * value_bytes, kBlockValues * static_cast<int>(compression) / 8 + 2, 640};
}

// How slowly a communication kernel takes the first `length` units of each chunk. See
// Mover::AwaitTurn.
struct RateLimit {
  int64_t length;
  float sending_cycles, reading_cycles;  // from one unit of a tile to the next
};

// Set if the kernel is a communication kernel: a gather that counts its tiles for a matmul, or a
// scatter that waits for a matmul's.
struct Overlap {
  Progress progress;
  RateLimit rate_limit;
  TileScheduler scheduler;  // these two are for a scatter
  int64_t row_units;        // in a row of the matmul's tiles
};

// Lengths and positions count units.
struct KernelParams {
  const void* input;
  void* output;
  int64_t length;  // of a chunk; one-shot's only chunk is the whole input
  uint32_t tile;   // how much of each chunk a thread group handles in a round
  bool has_nan;
  bool discards;
  Divisor divisor;
  DeviceComm comm;
  int64_t starts[kMaxRanks];  // of the ranks' chunks
  Overlap overlap;
};

using Kernel = void (*)(KernelParams);

}  // namespace jaxreduce::gpu
