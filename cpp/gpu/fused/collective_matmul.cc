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
  gemm.clusters = std::clamp(std::min(sms, kMaxProgressCounts) / 2, 1, gemm.scheduler.items());
  return gemm;
}

// The shape that wastes least of the last wave of tiles.
Gemm ChooseShape(const GemmArgs& args, int sms, int most_rows) {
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

struct Overlapped {
  Plan transfer;
  Gemm gemm;
};

Overlapped PlanBoth(const Communicator& comm, int rank, const GemmArgs& args,
                    const Collective& collective, RowOrder order) {
  if (args.m % (comm.ranks() * kChunkRowMultiple) != 0) {
    throw Error("a matmul's ", args.m, " rows don't make whole tiles for each rank");
  }
  const Plan transfer = MakeOverlappedPlan(collective, comm);
  Gemm gemm = ChooseShape(args, comm.sms() - transfer.blocks, kChunkRowMultiple);
  gemm.scheduler.order = order;
  gemm.scheduler.first = rank;
  gemm.scheduler.chunks = comm.ranks();
  return {transfer, gemm};
}

}  // namespace

bool PrepareMatmuls(int gpu) {
  static std::mutex mutex;
  static std::map<int, bool> prepared;
  std::lock_guard lock(mutex);
  if (auto it = prepared.find(gpu); it != prepared.end()) return it->second;
  const bool hopper = GpuAttribute(gpu, cudaDevAttrComputeCapabilityMajor) == 9;
  if (hopper) OnGpu(gpu, sm90::LoadGemms);
  return prepared[gpu] = hopper;
}

Gemm PlanMatmul(const GemmArgs& args, int sms) { return ChooseShape(args, sms, INT32_MAX); }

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

void LaunchAllGatherMatmul(const Communicator& comm, const DeviceComm& device_comm,
                           const GemmArgs& args, const void* chunk, uint32_t* counts,
                           cudaStream_t stream) {
  const Collective gather{
      .dtype = args.dtype, .count = int64_t{args.m} * args.k, .operation = Operation::kAllGather};
  auto [transfer, gemm] = PlanBoth(comm, device_comm.rank, args, gather, RowOrder::kOwnFirst);
  gemm.scheduler.band = std::clamp(gemm.scheduler.chunk_rows() / 2, 1, kWidestBand / 2);
  gemm.gathering = {.progress = {counts, transfer.blocks * transfer.thread_groups, 1},
                    .own_chunk = chunk,
                    .item_bytes = static_cast<int>(transfer.tile * kVectorBytes)};
  Launch(gather, transfer, device_comm, chunk, const_cast<void*>(args.a), stream,
         {.progress = gemm.gathering.progress, .rate_limit = GatherRateLimit(transfer, gemm)});
  sm90::LaunchGemm(gemm, stream);
}

void LaunchMatmulReduceScatter(const Communicator& comm, const DeviceComm& device_comm,
                               const GemmArgs& args, Compression compression, void* chunk,
                               uint32_t* counts, cudaStream_t stream) {
  const Collective scatter{.dtype = args.dtype,
                           .count = int64_t{args.m} * args.n,
                           .compression = compression,
                           .operation = Operation::kReduceScatter};
  auto [transfer, gemm] = PlanBoth(comm, device_comm.rank, args, scatter, RowOrder::kInterleaved);
  // Nothing hides the departure of the last band, so a band is one row of tiles from each chunk.
  gemm.scheduler.band = CeilDiv(comm.ranks(), 2);
  gemm.departure = {counts, gemm.clusters, 2};
  sm90::LaunchGemm(gemm, stream);
  Launch(scatter, transfer, device_comm, args.d, chunk, stream,
         {gemm.departure, ScatterRateLimit(transfer, gemm), gemm.scheduler,
          transfer.chunks.length / gemm.scheduler.chunk_rows()});
}

}  // namespace jaxreduce::gpu
