// The argument of a collective's kernel.
#pragma once

#include <cstdint>

#include "core/collective.h"
#include "core/tile_scheduler.h"
#include "gpu/collectives/runs.h"
#include "gpu/comm/workspace.h"
#include "gpu/protocol/progress.h"

namespace jaxreduce::gpu {

// A unit is what one thread handles at a time: a vector, or 32 values if the call is compressed.
struct Geometry {
  int unit_bytes;
  int packet_bytes;  // the room for an encoded unit
  int threads;       // the most in a block; encoding takes more registers
  int block_bytes;   // the units that are encoded together; a chunk is a whole number of these
};

inline constexpr Geometry kPlainGeometry = {kVectorBytes, kVectorBytes, kMaxThreads, kVectorBytes};

inline constexpr int kUnitValues = 32, kCodedThreads = 640;

// A block of the direct protocol, and how many loads each of its threads has in flight.
inline constexpr int kDirectThreads = 512;
inline constexpr int kDirectDepth = 8;

// Each unit has room for the scale, although the units of a block share one.
template <class Codec>
constexpr Geometry QuantizedGeometry(int value_bytes) {
  constexpr int kValues = Codec::Block::kValues, kCodeBytes = sizeof(Codec::Block::words);
  return {kUnitValues * value_bytes,
          kCodeBytes / (kValues / kUnitValues) + Codec::kWireBytes - kCodeBytes, kCodedThreads,
          kValues * value_bytes};
}

constexpr Geometry LosslessGeometry(int value_bytes) {
  const int unit_bytes = kUnitValues * value_bytes;
  return {unit_bytes, unit_bytes + 1, kCodedThreads, unit_bytes};
}

inline Geometry GeometryOf(Compression compression, Dtype dtype) {
  if (compression == Compression::kNone) return kPlainGeometry;
  if (compression == Compression::kLossless) return LosslessGeometry(SizeOf(dtype));
  return WithCodec(compression,
                   [&]<class Codec>(Codec) { return QuantizedGeometry<Codec>(SizeOf(dtype)); });
}

inline Geometry GeometryOf(const Collective& c) { return GeometryOf(c.compression, c.dtype); }

// How slowly a kernel beside a GEMM takes the first `length` units of each chunk. See OverlapHooks.
struct RateLimit {
  int64_t length;
  float sending_cycles, reading_cycles;  // from one unit of a tile to the next
  bool awaits_stores;                    // whether a thread has only one store under way
};

// Set if the kernel runs beside a GEMM. A gather counts its tiles for the GEMM, and a sum waits
// for the GEMM's tiles.
struct Overlap {
  Progress progress;
  RateLimit rate_limit;
  TileScheduler scheduler;  // these two are for a sum
  int64_t row_units;        // of each chunk, in a row of the matmul's tiles
};

// Lengths and positions count units.
struct KernelParams {
  const void* input;
  void* output;
  int64_t length;  // of a chunk; one-shot's only chunk is the whole input
  uint32_t tile;   // how much of each chunk a thread group handles in a round
  bool has_nan;
  bool lends;  // on the direct protocol: whether the peers can touch this rank's buffers
  Reduction reduction;
  DeviceComm comm;
  int64_t starts[kMaxRanks];  // of the ranks' chunks
  Runs input_runs, output_runs;
  Overlap overlap;
};

}  // namespace jaxreduce::gpu
