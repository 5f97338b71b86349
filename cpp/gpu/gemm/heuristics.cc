#include "gpu/gemm/heuristics.h"

#include <algorithm>

#include "core/partition.h"

namespace jaxreduce::gpu {
namespace {

using sm90::Gemm;
using sm90::TileShape;

// The GEMM's speed with the smallest tiles, relative to the largest.
constexpr double kSmallTileEfficiency = 0.8;
// From here on, balancing the clusters' work is worth the launch that resets their counter.
constexpr double kFlopsForClaims = 2e10;

Gemm WithShape(const GemmArgs& args, TileShape shape, int sms) {
  Gemm gemm{};
  gemm.args = args;
  gemm.shape = shape;
  gemm.scheduler = {.order = RowOrder::kFromPivot,
                    .rows = static_cast<int>(CeilDiv(args.m, TileRows(shape))),
                    .columns = static_cast<int>(CeilDiv(args.n, TileColumns(shape))),
                    .band = kWidestBand * 128 / TileRows(shape),
                    .first = 0,
                    .chunks = 1,
                    .run = 1};
  gemm.clusters = std::clamp(std::min(sms, kMaxProgressCounts - 1) / 2, 1, gemm.scheduler.items());
  return gemm;
}

}  // namespace

Gemm PlanMatmul(const GemmArgs& args, int sms, int most_rows) {
  auto cost = [](const Gemm& gemm) {
    const double area = TileRows(gemm.shape) * TileColumns(gemm.shape);
    return CeilDiv(gemm.scheduler.items(), gemm.clusters) * area /
           (gemm.shape == TileShape::k128x128 ? kSmallTileEfficiency : 1);
  };
  Gemm best = WithShape(args, sm90::kTileShapes[0], sms);
  for (TileShape shape : sm90::kTileShapes) {
    const Gemm gemm = WithShape(args, shape, sms);
    if (!args.column_major_a && TileRows(shape) <= most_rows && cost(gemm) < cost(best))
      best = gemm;
  }
  return best;
}

Gemm PlanAsyncInputMatmul(const GemmArgs& args, const sm90::Signals& signals, int pivot, int sms) {
  Gemm gemm = PlanMatmul(args, sms);
  const int tile_rows = TileRows(gemm.shape);
  gemm.signals = signals;
  gemm.scheduler.first =
      CeilDiv(int64_t{pivot} * signals.chunk_rows, tile_rows) % gemm.scheduler.rows;
  // A band of more than a chunk would wait for the next chunk before it has finished this one.
  gemm.scheduler.band = std::clamp(signals.chunk_rows / (2 * tile_rows), 1, gemm.scheduler.band);
  return gemm;
}

sm90::GroupedGemm PlanGroupedMatmul(const sm90::GroupedArgs& args, int sms, uint32_t* scratch) {
  using sm90::kMostGroupedRows;
  const bool is_gradient = args.product == sm90::GroupedProduct::kWeightsGradient;
  // Most groups fit in one tile if that has room for a half more than their mean.
  const int64_t usual_rows = std::max<int64_t>(3 * CeilDiv(args.m, int64_t{2} * args.groups), 64);
  const int64_t rows =
      is_gradient ? RoundUp(args.k, 64) : RoundUp(std::min<int64_t>(args.m, usual_rows), 32);
  const int tile_rows = std::min<int64_t>(rows, kMostGroupedRows);
  const int64_t row_tiles = is_gradient
                                ? args.groups * CeilDiv(args.k, tile_rows)
                                : CeilDiv(args.m, tile_rows) + std::min(args.groups, args.m);
  const int64_t most_items = row_tiles * CeilDiv(args.n, sm90::kGroupedColumns);
  if (most_items > INT32_MAX / 2) throw Error("a grouped matmul has too many tiles");
  const bool is_long = 2.0 * args.m * args.n * args.k > kFlopsForClaims;
  return {args, tile_rows, kWidestBand, static_cast<int>(std::min<int64_t>(sms / 2, most_items)),
          is_long ? scratch : nullptr};
}

}  // namespace jaxreduce::gpu
