#include "gpu/collectives/plan.h"

#include <algorithm>

#include "gpu/collectives/link.h"

namespace jaxreduce::gpu {
namespace {

constexpr int64_t kChunkAlignment = kLineBytes / kVectorBytes;

CollectiveKernel KernelFor(const Collective& c, const CommShape& comm, const Plan& plan) {
  if (plan.algorithm == Algorithm::kPairwise) return FindPairwiseKernel(c);
  const KernelKey key{c, plan.algorithm, plan.protocol, comm.ranks};
  const CollectiveKernel kernel =
      WithOperation(c.operation, [&]<class Known>(Known) { return FindKernel<Known::value>(key); });
  if (!kernel) throw Error(c.traits().target, " has no kernel for these options");
  return kernel;
}

void PlanLowLatency(LowLatencyShape shape, Plan& plan) {
  plan.protocol = Protocol::kLowLatency;
  plan.tile = shape.tile;
  plan.blocks = shape.blocks;
  plan.threads = shape.threads;
}

// The longest tile that the Simple protocol's buffers hold.
int64_t LongestTile(const Geometry& geometry, const CommShape& comm) {
  const int64_t slot_bytes = RoundDown(comm.layout.simple_buffer_bytes / comm.ranks, kLineBytes);
  return RoundDown(slot_bytes / geometry.packet_bytes, kWarp);
}

void PlanSimple(const Collective& collective, const CommShape& comm, int blocks, Plan& plan) {
  const Geometry geometry = GeometryOf(collective);
  const int64_t channels = blocks * kMaxThreadGroups;
  const int64_t length = plan.chunks.length;
  const int ranks = comm.ranks;
  const int64_t in_flight = InFlight(collective.method);
  auto tile_for = [&](int64_t bytes) {
    return CeilDiv(bytes, channels * (ranks - 1) * geometry.packet_bytes);
  };
  const int64_t room = LongestTile(geometry, comm);
  if (room == 0) {
    throw Error("JAXREDUCE_WORKSPACE_BYTES is too small for this codec at ", ranks, " ranks");
  }
  // Every thread group gets the same number of rounds, or the last round would leave most of them
  // idle.
  const int64_t share = CeilDiv(length, channels);
  int64_t wanted = share / tile_for(in_flight);
  // A much longer round leaves each direction of NVLink idle while the other is busy.
  if (!collective.method.over_pcie) {
    wanted = std::min(CeilDiv(share, tile_for(in_flight)), share / tile_for(kLeastInFlight));
  }
  const int64_t rounds = std::max({int64_t{1}, wanted, CeilDiv(share, room)});
  plan.tile = RoundUp(CeilDiv(share, rounds), kWarp);
  plan.thread_groups = kMaxThreadGroups;
  // While one thread group waits for its peers, the other keeps the SM busy. In a single short
  // round they would wait together, and only double the signals.
  if (rounds == 1 && 2 * plan.tile <= std::min<int64_t>(room, geometry.threads / 2)) {
    plan.thread_groups = 1;
    plan.tile *= 2;
  }
  plan.blocks = std::min<int64_t>(blocks, CeilDiv(length, plan.tile));
  const int64_t passes = CeilDiv(plan.tile, geometry.threads / kMaxThreadGroups);
  plan.threads = RoundUp(CeilDiv(plan.tile, passes), kWarp);
}

void MakeDirect(const CommShape& comm, Plan& plan) {
  plan.protocol = Protocol::kDirect;
  plan.direct_gpus = comm.direct_gpus;
  plan.threads = std::min(plan.threads, kDirectThreads / plan.thread_groups);
}

// A tile is what a block loads at once, so that the blocks sweep over the buffers side by side.
void PlanDirect(const Collective& collective, const CommShape& comm, Plan& plan) {
  // A pair's gather is a tenth faster with half as many loads at once.
  const int loads =
      collective.traits().is_reduction || comm.ranks == 2 ? UnrolledRanks(comm.ranks) : 1;
  const int64_t longest =
      std::min<int64_t>(kDirectThreads * kDirectDepth / loads, LongestTile(kPlainGeometry, comm));
  const int64_t share = CeilDiv(plan.chunks.length, comm.layout.blocks);
  plan.tile = RoundUp(CeilDiv(share, CeilDiv(share, longest)), kWarp);
  plan.blocks = std::min<int64_t>(comm.layout.blocks, CeilDiv(plan.chunks.length, plan.tile));
  plan.threads = plan.tile + kWarp;  // a warp for the signals
  MakeDirect(comm, plan);
}

// `exact` chunks don't overlap.
Chunks ChunksOf(const Collective& collective, const CommShape& comm, bool exact) {
  const auto [unit_bytes, packet_bytes, threads, block_bytes] = GeometryOf(collective);
  if (collective.bytes() % (block_bytes * (exact ? comm.ranks : 1)) != 0) {
    throw Error("a call on ", collective.bytes(), " bytes is not made of ", block_bytes,
                "-byte units");
  }
  const int chunks = collective.method.algorithm == Algorithm::kOneShot ? 1 : comm.ranks;
  return Chunks::Cover(collective.bytes() / unit_bytes, chunks, exact ? 1 : kChunkAlignment);
}

}  // namespace

Plan MakeGrid(const Collective& collective, Chunks chunks, int arrays, const CommShape& comm) {
  Plan plan{collective.method.algorithm, chunks};
  if (const auto shape = FitLowLatency(collective.method, chunks.length, comm)) {
    PlanLowLatency(*shape, plan);
  } else if (IsDirect(collective.method, comm) && arrays <= comm.layout.announced_arrays) {
    PlanDirect(collective, comm, plan);
  } else {
    PlanSimple(collective, comm, StagingBlocks(collective, comm), plan);
  }
  return plan;
}

Plan MakePlan(const Collective& collective, const CommShape& comm) {
  const Chunks chunks = ChunksOf(collective, comm, collective.traits().is_chunked());
  Plan plan = MakeGrid(collective, chunks, 1, comm);
  plan.kernel = KernelFor(collective, comm, plan);
  return plan;
}

Plan MakeOverlappedPlan(const Collective& collective, const CommShape& comm, int blocks) {
  Plan plan{collective.method.algorithm, ChunksOf(collective, comm, /*exact=*/true)};
  PlanSimple(collective, comm, blocks, plan);
  plan.blocks = blocks;
  if (IsDirect(collective.method, comm)) MakeDirect(comm, plan);
  const bool is_plain =
      collective.compression == Compression::kNone && plan.algorithm == Algorithm::kTwoShot;
  plan.kernel = plan.is_direct() ? FindOverlappedDirectKernel(collective, comm.ranks)
                : is_plain       ? FindOverlappedKernel(collective, comm.ranks)
                                 : KernelFor(collective, comm, plan);
  return plan;
}

std::optional<FusedPlan> MakeFusedPlan(const Collective& collective, int64_t rows, int row_vectors,
                                       const CommShape& comm) {
  const int max_blocks = comm.layout.low_latency_blocks,
            max_threads = LowLatencyThreads(comm.ranks);
  if (collective.method.protocol != Protocol::kLowLatency || max_blocks == 0) return {};
  const int64_t block_rows = CeilDiv(rows, max_blocks);
  const int64_t size = block_rows * row_vectors, slots = block_rows * RoundUp(row_vectors, kWarp);
  const int chunks = collective.method.algorithm == Algorithm::kOneShot ? 1 : comm.ranks;
  if (slots > kMaxFusedVectors || CeilDiv(size, chunks) > max_threads) return {};
  return FusedPlan{static_cast<int>(CeilDiv(rows, block_rows)),
                   std::min<int>(slots + kWarp, max_threads), static_cast<int>(block_rows)};
}

}  // namespace jaxreduce::gpu
