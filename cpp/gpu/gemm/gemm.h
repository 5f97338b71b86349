// A persistent GEMM for sm_90, with two schedules. The dense one starts on each row of A as it
// arrives, and the grouped one gives each group of rows its own weights. This header needs no
// CUTLASS.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "core/tile_scheduler.h"
#include "gpu/protocol/progress.h"
#include "platform/runtime.h"

namespace jaxreduce::gpu::sm90 {

// D = A B in float16 or bfloat16, summed in float32. D is row-major. All rows, or columns
// of a column-major operand, must start at multiples of 16 bytes.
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
  bool column_major_a = false;  // only with the first tile shape, and an A that is already there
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

// A's chunks are being gathered.
struct Gathering {
  Progress progress;
  const void* own_chunk;  // if it is set, the rank's own rows are read from there at once
  int64_t row_units;      // of each chunk, in a row of tiles
  int item_units;         // of each chunk, which one item of the progress brings

  // How many items bring the rows of tiles up to this place in each chunk.
  JR_INLINE int64_t ItemsFor(int place) const {
    return ((place + 1) * row_units + item_units - 1) / item_units;
  }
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

// `m` rows fall into `groups` consecutive groups. X is [m, k], Y is [m, n] and W is [groups, k, n].
enum class GroupedProduct {
  kForward,          // Y = X W
  kTransposed,       // the same, with W stored as [groups, n, k]
  kWeightsGradient,  // W = X' Y
};

// All arrays are row-major, and their rows start at multiples of 16 bytes. A negative size counts
// as zero, and a group ends at row `m` at the latest. Rows of Y after the last group become zero.
struct GroupedArgs {
  GroupedProduct product;
  Dtype dtype;  // of the operands, or of the result if they are FP8
  int m, n, k, groups;
  const int32_t* sizes;  // in device memory
  const void* lhs;       // X
  const void* rhs;
  void* result;
  bool float32_result = false;
  bool int8_weights = false;  // only with kForward
  // As in GemmArgs, and only with kTransposed. Each group has its own scales for the columns.
  const float* row_scales = nullptr;
  const float* column_scales = nullptr;
};

// The grouped schedule computes transposed tiles, because only a wgmma's width can vary.
inline constexpr int kGroupedColumns = 256;  // of the result, in the tiles of a cluster
inline constexpr int kMostGroupedRows = 256;
inline constexpr int kMostGroupedLength = 1 << 30;  // of m, n, k and groups

struct GroupedGemm {
  GroupedArgs args;
  int tile_rows;  // of the result, at most; fewer leave room for a deeper pipeline
  int band;       // see TileScheduler::band
  int clusters;
  uint32_t* claims;  // as in Gemm
};

// False in a build whose CUDA architectures do not include sm_90. LaunchGemm then throws.
extern const bool kHasGemm;

void LaunchGemm(const Gemm& gemm, Stream stream);
void LaunchGemm(const GroupedGemm& gemm, Stream stream);

}  // namespace jaxreduce::gpu::sm90
