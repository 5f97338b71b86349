#include "gpu/fused/collective_matmul.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "gpu/collectives/launch.h"
#include "gpu/fused/rate_limit.h"

namespace jaxreduce::gpu {
namespace {

using sm90::Gemm;
using sm90::TileShape;

// Of the matmul's speed, relative to the largest tiles.
constexpr double kSmallTileEfficiency = 0.8;
constexpr int kWidestBand = 8;

Gemm WithShape(const Product& product, TileShape shape, int sms) {
  Gemm gemm{};
  gemm.product = product;
  gemm.shape = shape;
  gemm.schedule = {.order = RowOrder::kFromPivot,
                   .rows = static_cast<int>(CeilDiv(product.m, TileRows(shape))),
                   .columns = static_cast<int>(CeilDiv(product.n, TileColumns(shape))),
                   .band = kWidestBand * 128 / TileRows(shape),
                   .first = 0,
                   .pieces = 1};
  gemm.clusters = std::clamp(std::min(sms, kMaxProgressCounts) / 2, 1, gemm.schedule.items());
  return gemm;
}

// The shape that wastes least of the last wave of tiles.
Gemm ChooseShape(const Product& product, int sms, int most_rows) {
  auto cost = [](const Gemm& gemm) {
    const double area = TileRows(gemm.shape) * TileColumns(gemm.shape);
    return CeilDiv(gemm.schedule.items(), gemm.clusters) * area /
           (gemm.shape == TileShape::k128x128 ? kSmallTileEfficiency : 1);
  };
  Gemm best = WithShape(product, sm90::kTileShapes[0], sms);
  for (TileShape shape : sm90::kTileShapes) {
    const Gemm gemm = WithShape(product, shape, sms);
    if (TileRows(shape) <= most_rows && cost(gemm) < cost(best)) best = gemm;
  }
  return best;
}

struct Overlapped {
  Plan mover;
  Gemm gemm;
};

Overlapped PlanBoth(const Group& group, int rank, const Product& product,
                    const Collective& collective, RowOrder order) {
  if (product.m % (group.ranks() * kPieceRowMultiple) != 0) {
    throw Error("a matmul's ", product.m, " rows don't make whole tiles for each rank");
  }
  const Plan mover = MakeMoverPlan(collective, group);
  Gemm gemm = ChooseShape(product, group.sms() - mover.blocks, kPieceRowMultiple);
  gemm.schedule.order = order;
  gemm.schedule.first = rank;
  gemm.schedule.pieces = group.ranks();
  return {mover, gemm};
}

}  // namespace

bool PrepareMatmuls(int card) {
  static std::mutex mutex;
  static std::map<int, bool> prepared;
  std::lock_guard lock(mutex);
  if (auto it = prepared.find(card); it != prepared.end()) return it->second;
  const bool hopper = CardAttribute(card, cudaDevAttrComputeCapabilityMajor) == 9;
  if (hopper) OnCard(card, sm90::LoadGemms);
  return prepared[card] = hopper;
}

Gemm PlanMatmul(const Product& product, int sms) { return ChooseShape(product, sms, INT32_MAX); }

Gemm PlanAsyncInputMatmul(const Product& product, const sm90::Signals& signals, int pivot,
                          int sms) {
  Gemm gemm = PlanMatmul(product, sms);
  const int tile_rows = TileRows(gemm.shape);
  gemm.signals = signals;
  gemm.schedule.first =
      CeilDiv(int64_t{pivot} * signals.chunk_rows, tile_rows) % gemm.schedule.rows;
  // A band of more than a chunk would wait for the next chunk before it has finished this one.
  gemm.schedule.band = std::clamp(signals.chunk_rows / (2 * tile_rows), 1, gemm.schedule.band);
  return gemm;
}

void LaunchAllGatherMatmul(const Group& group, const Endpoint& endpoint, const Product& product,
                           const void* piece, uint32_t* counts, cudaStream_t stream) {
  const Collective gather{.dtype = product.dtype,
                          .count = int64_t{product.m} * product.k,
                          .operation = Operation::kAllGather};
  auto [mover, gemm] = PlanBoth(group, endpoint.rank, product, gather, RowOrder::kOwnFirst);
  gemm.schedule.band = std::clamp(gemm.schedule.piece_rows() / 2, 1, kWidestBand / 2);
  gemm.gathering = {.progress = {counts, mover.blocks * mover.teams, 1},
                    .own_piece = piece,
                    .item_bytes = static_cast<int>(mover.tile * kVectorBytes)};
  Launch(gather, mover, endpoint, piece, const_cast<void*>(product.a), stream,
         {.progress = gemm.gathering.progress, .pace = PaceOfGather(mover, gemm)});
  sm90::LaunchGemm(gemm, stream);
}

void LaunchMatmulReduceScatter(const Group& group, const Endpoint& endpoint, const Product& product,
                               Compression compression, void* piece, uint32_t* counts,
                               cudaStream_t stream) {
  const Collective scatter{.dtype = product.dtype,
                           .count = int64_t{product.m} * product.n,
                           .compression = compression,
                           .operation = Operation::kReduceScatter};
  auto [mover, gemm] = PlanBoth(group, endpoint.rank, product, scatter, RowOrder::kInterleaved);
  // Nothing hides the departure of the last band, so a band is one row of tiles from each piece.
  gemm.schedule.band = CeilDiv(group.ranks(), 2);
  gemm.departure = {counts, gemm.clusters, 2};
  sm90::LaunchGemm(gemm, stream);
  Launch(scatter, mover, endpoint, product.d, piece, stream,
         {gemm.departure, PaceOfScatter(mover, gemm), gemm.schedule,
          mover.pieces.length / gemm.schedule.piece_rows()});
}

}  // namespace jaxreduce::gpu
