#include "gpu/gemm/heuristics.h"

#include <algorithm>

#include "core/partition.h"

namespace jaxreduce::gpu {
namespace {

using sm90::Gemm;
using sm90::TileShape;

// The GEMM's speed with the smallest tiles, relative to the largest.
constexpr double kSmallTileEfficiency = 0.8;

Gemm WithShape(const GemmArgs& args, TileShape shape, int sms) {
  Gemm gemm{};
  gemm.args = args;
  gemm.shape = shape;
  gemm.scheduler = {.order = RowOrder::kFromPivot,
                    .rows = static_cast<int>(CeilDiv(args.m, TileRows(shape))),
                    .columns = static_cast<int>(CeilDiv(args.n, TileColumns(shape))),
                    .band = kWidestBand * 128 / TileRows(shape),
                    .first = 0,
                    .chunks = 1};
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
    if (TileRows(shape) <= most_rows && cost(gemm) < cost(best)) best = gemm;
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

}  // namespace jaxreduce::gpu
