// A persistent GEMM for sm_90 that starts on each row of A as it arrives. This header needs no
// CUTLASS.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "core/tile_scheduler.h"
#include "gpu/protocol/progress.h"
#include "platform/runtime.h"

namespace jaxreduce::gpu::sm90 {

// D = A B in float16 or bfloat16, summed in float32. A and D are row-major. All rows, and columns
// of a column-major B, must start at multiples of 16 bytes.
struct GemmArgs {
  Dtype dtype;
  int m, n, k;
  bool column_major_b;
  const void* a;
  const void* b;
  void* d;
  // If these are set, A and B are e4m3, and `k` counts pairs of values. B is column-major. Each sum
  // is multiplied by the scale of its row and then by that of its column.
  const float* row_scales = nullptr;
  const float* column_scales = nullptr;
};

enum class TileShape { k128x256, k256x160, k128x128 };
inline constexpr TileShape kTileShapes[] = {TileShape::k128x256, TileShape::k256x160,
                                            TileShape::k128x128};

constexpr int TileRows(TileShape shape) { return shape == TileShape::k256x160 ? 256 : 128; }
constexpr int TileColumns(TileShape shape) {
  return shape == TileShape::k128x256 ? 256 : shape == TileShape::k256x160 ? 160 : 128;
}

// A's rows come in equal chunks. A chunk is read once its signal is not zero.
struct Signals {
  const uint32_t* raised = nullptr;
  int chunk_rows;
  uint64_t timeout_ns;
  uint32_t* late_chunk;  // in host memory: a late chunk's index plus one
};

// A's chunks are being gathered. The rank's own chunk is not, and is at `own_chunk`.
struct Gathering {
  Progress progress;
  const void* own_chunk;
  int item_bytes;  // how much of each chunk one item of the progress brings
};

// At most one of `signals`, `gathering` and `departure` is set.
struct Gemm {
  GemmArgs args;
  TileShape shape;
  TileScheduler scheduler;
  int clusters;      // of two blocks
  uint32_t* claims;  // counts the items taken, from zero; null if they go round-robin
  Signals signals;
  Gathering gathering;
  Progress departure;  // of the schedule's items; each block is a worker
};

// False in a build whose CUDA architectures do not include sm_90. LaunchGemm then throws.
extern const bool kHasGemm;

void LaunchGemm(const Gemm& gemm, Stream stream);

}  // namespace jaxreduce::gpu::sm90
