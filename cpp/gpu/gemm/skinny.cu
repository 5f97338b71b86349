// The TMA unit copies tiles of the weights and of x into a ring in shared memory. The weights are
// the larger operand of the tensor cores' instruction. That does not care which column is which, so
// a lane takes 8 neighbouring ones.
#include "core/partition.h"
#include "gpu/gemm/int8.cuh"
#include "gpu/gemm/skinny.h"
#include "platform/launch.h"
#include "platform/tma.cuh"

namespace jaxreduce::gpu {
namespace {

constexpr int kTileTokens = 8;                                   // those of one instruction
constexpr int kHalves = 2, kHalfDepth = kSkinnyDepth / kHalves;  // of a stage
constexpr int kWarpDepth = 16, kWarpColumns = 64;                // a warp's part of each
constexpr int kLayers = kHalfDepth / kWarpDepth;                 // of warps that share a column
constexpr int kMultiplyingWarps = kLayers * kSkinnyColumns / kWarpColumns;
constexpr int kSkinnyThreads = (kMultiplyingWarps + 1) * kWarp;  // the last warp copies
constexpr int kRingBytes = 172 << 10;                            // which leaves room for the sum

struct SkinnyParams {
  TensorMap x[kMaxWeights], weights[kMaxWeights];
  SkinnyMatmul matmul;
  int items;
  bool starts_early;
};

JR_INLINE int StripsOf(const SkinnyMatmul::Term& term) {
  return (term.columns + kSkinnyColumns - 1) / kSkinnyColumns;
}

int ItemsOf(const SkinnyMatmul& matmul) {
  int strips = 0;
  for (const SkinnyMatmul::Term& term : matmul.terms) strips += StripsOf(term);
  return strips * matmul.splits;
}

// A block's work at one time: one split of kSkinnyColumns columns. The splits take turns along k,
// so all blocks read the weights from their start.
struct Item {
  __device__ Item(const SkinnyMatmul& matmul, unsigned number) : split(number % matmul.splits) {
    int strip = number / matmul.splits;
    for (; strip >= StripsOf(matmul.terms[term]); ++term) {
      strip -= StripsOf(matmul.terms[term]), before += matmul.terms[term].columns;
    }
    first = strip * kSkinnyColumns;
  }

  int split, term = 0;
  int first, before = 0;  // its first column in its term, and the columns of the earlier terms
};

// `Row` is 8 weights, and there are up to 8 * kTiles tokens.
template <class Format, class Row, int kTiles>
struct alignas(1024) Stage {
  static constexpr int kWeightBytes = sizeof(Row) / 8, kTokens = kTiles * kTileTokens;
  using Sums = float[kTiles][4][4];

  JR_INLINE static constexpr Box WeightBox() {
    return {kSkinnyDepth, 128 / kWeightBytes, kWeightBytes};
  }
  JR_INLINE static constexpr Box TokenBox() { return {kTokens, kHalfDepth, 2}; }

  __device__ void Multiply(int half, Sums& sums) const {
    const unsigned warp = threadIdx.x / kWarp, octet = threadIdx.x % kWarp / 4;
    const unsigned depth = warp % kLayers * kWarpDepth + threadIdx.x % 4 * 2;
    const unsigned byte = (warp / kLayers * kWarpColumns + 8 * octet) * kWeightBytes;
    Row rows[4];  // 8 rows further on, the swizzle is the same
    JR_UNROLL for (int i = 0; i < 4; ++i) {
      const std::byte* at = weights[byte / 128] + WeightBox().Offset(depth + i % 2, byte % 128);
      rows[i] = *reinterpret_cast<const Row*>(at + (half * kHalfDepth + i / 2 * 8) * 128);
    }
    Vector a[4];
    JR_UNROLL for (int i = 0; i < 4; ++i) {
      a[i] = {Pair(rows, 2 * i), Pair(rows, 2 * i + 1), Pair(rows + 2, 2 * i),
              Pair(rows + 2, 2 * i + 1)};
    }
    JR_UNROLL for (int tile = 0; tile < kTiles; ++tile) {
      auto pair = [&](int further) {
        const std::byte* at = tokens[half] + TokenBox().Offset(octet, 2 * (depth + further));
        return *reinterpret_cast<const uint32_t*>(at + tile * kTileTokens * 128);
      };
      const uint2 b = {pair(0), pair(8)};
      JR_UNROLL for (int i = 0; i < 4; ++i) MultiplyAdd<Format>(a[i], b, sums[tile][i]);
    }
  }

  // The values of one column in two neighbouring rows.
  __device__ static uint32_t Pair(const Row* rows, int column) {
    auto word = [&](int row) { return (&rows[row].x)[column * kWeightBytes / 4]; };
    if constexpr (kWeightBytes == 1) {
      return WidenInt8Pair<Format>(__byte_perm(word(0), word(1), 0x400 + column % 4 * 0x101));
    } else {
      return __byte_perm(word(0), word(1), column % 2 ? 0x7632 : 0x5410);
    }
  }

  std::byte weights[kWeightBytes][kSkinnyDepth * 128];  // boxes, side by side
  std::byte tokens[kHalves][kTokens * 128];
};

// A stage is full once its copies have arrived, and free once every multiplying warp has read it.
template <class Stage>
struct Ring {
  static constexpr int kStages = (kRingBytes - 2048) / sizeof(Stage);

  struct Place {
    __device__ void Advance() {
      if (++index == kStages) index = 0, ++lap;
    }
    int index = 0, lap = 0;
  };

  Stage stages[kStages];
  PhaseBarrier full[kStages], free[kStages];
};

// Calls visit(item, layer, depth) for each of the block's stages, as long as that returns true.
template <class Visit>
__device__ void ForEachStage(const SkinnyParams& params, Visit visit) {
  const SkinnyMatmul& matmul = params.matmul;
  for (int number = blockIdx.x; number < params.items; number += gridDim.x) {
    const Item item(matmul, number);
    const int layer = matmul.terms[item.term].weights.Layer();
    _Pragma("unroll 1") for (int depth = item.split * kSkinnyDepth; depth < matmul.k;
                             depth += matmul.splits * kSkinnyDepth) {
      if (!visit(item, layer, depth)) return;
    }
  }
}

// For one thread.
template <class Stage>
__device__ void CopyStages(const SkinnyParams& params, Ring<Stage>& ring) {
  auto copy_weights = [&](int index, const Item& item, int layer, int depth) {
    ExpectBytes(ring.full[index], sizeof(Stage));
    JR_UNROLL for (int i = 0; i < Stage::kWeightBytes; ++i) {
      CopyBox(ring.stages[index].weights[i], params.weights[item.term],
              item.first + i * Stage::WeightBox().columns, depth, layer, ring.full[index],
              /*is_read_once=*/true);
    }
  };
  int early = 0;  // the stages that already have their weights
  PrefetchTensorMap(params.x[Item(params.matmul, blockIdx.x).term]);
  if (params.starts_early) {
    ForEachStage(params, [&](const Item& item, int layer, int depth) {
      copy_weights(early, item, layer, depth);
      return ++early < Ring<Stage>::kStages;
    });
  }
  AwaitPreviousKernel();
  typename Ring<Stage>::Place at;
  ForEachStage(params, [&](const Item& item, int layer, int depth) {
    if (at.lap > 0) AwaitPhase(ring.free[at.index], at.lap - 1);
    if (at.lap > 0 || at.index >= early) copy_weights(at.index, item, layer, depth);
    JR_UNROLL for (int i = 0; i < kHalves; ++i) {
      CopyBox(ring.stages[at.index].tokens[i], params.x[item.term], depth + i * kHalfDepth, 0, 0,
              ring.full[at.index], /*is_read_once=*/false);
    }
    at.Advance();
    return true;
  });
}

// Adds the layers' sums in order, stores the total, and clears the sums.
template <int kTiles>
__device__ void StoreParts(const SkinnyMatmul& matmul, const Item& item,
                           float (&sums)[kTiles][4][4]) {
  __shared__ float4 of_layers[kLayers][kTileTokens][kWarp + 1];
  static_assert(kMultiplyingWarps == kTileTokens && kSkinnyColumns == 4 * kWarp);
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const bool has_columns = item.first + 4 * lane < matmul.terms[item.term].columns;
  float* row = matmul.parts + int64_t{item.split * matmul.m + warp} * matmul.n;
  JR_UNROLL for (int tile = 0; tile < kTiles; ++tile, row += kTileTokens * matmul.n) {
    SyncWarps(1, kMultiplyingWarps);
    JR_UNROLL for (int i = 0; i < 4; ++i) {  // for each of two tokens, two times four columns
      float *first = sums[tile][i / 2 * 2] + i % 2, *second = sums[tile][i / 2 * 2 + 1] + i % 2;
      of_layers[warp % kLayers][lane % 4 * 2 + i % 2][warp / kLayers * 16 + lane / 4 * 2 + i / 2] =
          {first[0], first[2], second[0], second[2]};
      first[0] = first[2] = second[0] = second[2] = 0;
    }
    SyncWarps(1, kMultiplyingWarps);
    float4 total = of_layers[0][warp][lane];
    JR_UNROLL for (int layer = 1; layer < kLayers; ++layer) {
      const float4 more = of_layers[layer][warp][lane];
      total = {total.x + more.x, total.y + more.y, total.z + more.z, total.w + more.w};
    }
    if (has_columns && tile * kTileTokens + warp < matmul.m) {
      reinterpret_cast<float4*>(row + item.before + item.first)[lane] = total;
    }
  }
}

template <class Stage>
__global__ void __launch_bounds__(kSkinnyThreads, 1)
    Skinny(const __grid_constant__ SkinnyParams params) {
  Ring<Stage>& ring = DynamicSharedMemory<Ring<Stage>>();
  const bool copies = threadIdx.x == kMultiplyingWarps * kWarp;
  if (copies) {
    PrefetchTensorMap(params.weights[0]);
    JR_UNROLL for (int i = 0; i < Ring<Stage>::kStages; ++i) {
      InitBarrier(ring.full[i], 1);
      InitBarrier(ring.free[i], kMultiplyingWarps);
    }
    PublishBarriers();
  }
  __syncthreads();
  if (copies) CopyStages(params, ring);
  if (threadIdx.x >= kMultiplyingWarps * kWarp) return;

  AwaitPreviousKernel();
  AllowNextKernel();
  typename Stage::Sums sums = {};
  typename Ring<Stage>::Place at;
  ForEachStage(params, [&](const Item& item, int, int depth) {
    AwaitPhase(ring.full[at.index], at.lap);
    JR_UNROLL for (int half = 0; half < kHalves; ++half) ring.stages[at.index].Multiply(half, sums);
    FinishReads();
    __syncwarp();
    if (threadIdx.x % kWarp == 0) Arrive(ring.free[at.index]);
    at.Advance();
    if (depth + params.matmul.splits * kSkinnyDepth >= params.matmul.k) {
      StoreParts(params.matmul, item, sums);
    }
    return true;
  });
}

template <class Format, class Row, class Visit>
void WithStage(int tokens, Visit visit) {
  if (tokens <= kTileTokens) return visit(std::type_identity<Stage<Format, Row, 1>>{});
  if (tokens <= 4 * kTileTokens) return visit(std::type_identity<Stage<Format, Row, 4>>{});
  visit(std::type_identity<Stage<Format, Row, kMaxSkinnyRows / kTileTokens>>{});
}

}  // namespace

int BlocksFor(const SkinnyMatmul& matmul, int sms) {
  const int items = ItemsOf(matmul);
  return CeilDiv(items, CeilDiv(items, sms));
}

void LaunchSkinnyMatmul(const SkinnyMatmul& matmul, int sms, bool starts_early, Stream stream) {
  auto launch = [&]<class Stage>(std::type_identity<Stage>) {
    SkinnyParams params{.matmul = matmul, .items = ItemsOf(matmul), .starts_early = starts_early};
    for (int i = 0; i < kMaxWeights && matmul.terms[i].columns; ++i) {
      const auto& [x, weights, columns] = matmul.terms[i];
      params.x[i] = MakeTensorMap({x, matmul.k, matmul.m}, Stage::TokenBox());
      params.weights[i] =
          MakeTensorMap({weights.stack, columns, matmul.k, weights.layers}, Stage::WeightBox());
    }
    kKernel<Skinny<Stage>, kRingBytes, /*kSm90=*/true, /*kHasCompany=*/true>.Enqueue(
        params, stream,
        {.grid = BlocksFor(matmul, sms), .block = kSkinnyThreads, .beside_previous = starts_early});
  };
  auto with_format = [&]<class Format>(Format) {
    matmul.has_int8 ? WithStage<Format, uint2>(matmul.m, launch)
                    : WithStage<Format, Vector>(matmul.m, launch);
  };
  matmul.dtype == Dtype::kFloat16 ? with_format(Float16{}) : with_format(BFloat16{});
}

}  // namespace jaxreduce::gpu
