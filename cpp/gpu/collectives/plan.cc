#include "gpu/collectives/plan.h"

#include <algorithm>

#include "gpu/collectives/link.h"

namespace jaxreduce::gpu {
namespace {

constexpr int64_t kUsableL2Bytes = 24 * kMiB;  // half of an H100's, which keeps much of it twice
constexpr int64_t kChunkAlignment = kLineBytes / kVectorBytes;

bool IsDirect(const Collective& collective, const CommShape& comm) {
  const bool overwrites = collective.algorithm == Algorithm::kOneShot && collective.in_place;
  return !overwrites && PrefersDirect(collective, comm);
}

// The form that a call takes when it is staged in chunks.
Algorithm InChunks(const Collective& collective) {
  return IsPairwise(collective) ? Algorithm::kPairwise : Algorithm::kTwoShot;
}

// A second trip costs more than one-shot's extra bytes until the input is this large.
int64_t OneShotLimit(const Collective& collective, const CommShape& comm) {
  auto by_ranks = [&](int64_t two, int64_t four, int64_t eight) {
    return comm.ranks == 2 ? two : comm.ranks <= 4 ? four : eight;
  };
  switch (comm.link) {
    case Link::kLocal:  // the ranks share one L2 cache
      return by_ranks(IsDirect(collective, comm) ? 3 * kMiB : 576 * kKiB, 288 * kKiB, 96 * kKiB);
    case Link::kPeer:
      return by_ranks(INT64_MAX, 512 * kKiB, 256 * kKiB);
    case Link::kHost:
      return by_ranks(kMiB, 64 * kKiB, 16 * kKiB);
  }
  ThrowUnsupported("link", comm.link);
}

Algorithm ChooseShots(const Collective& collective, const CommShape& comm) {
  if (collective.traits().is_chunked() || collective.compression != Compression::kNone) {
    return InChunks(collective);
  }
  const bool is_small = collective.algorithm == Algorithm::kAuto &&
                        collective.bytes() < OneShotLimit(collective, comm);
  return is_small || collective.algorithm == Algorithm::kOneShot ? Algorithm::kOneShot
                                                                 : InChunks(collective);
}

CollectiveKernel KernelFor(const Collective& c, const CommShape& comm, const Plan& plan,
                           Protocol protocol) {
  if (plan.algorithm == Algorithm::kPairwise) return FindPairwiseKernel(c);
  const KernelKey key{c, plan.algorithm, protocol, comm.ranks};
  return WithOperation(c.operation,
                       [&]<class Known>(Known) { return FindKernel<Known::value>(key); });
}

bool PlanLowLatency(const Collective& collective, const CommShape& comm, Plan& plan) {
  if (IsPairwise(collective)) return false;
  if (IsDirect(collective, comm)) {
    if (collective.algorithm == Algorithm::kDirect) return false;
    // On one GPU a trip is short, and two shots with their slots soon cost more than its fences.
    const bool has_two_trips =
        plan.algorithm == Algorithm::kTwoShot && !collective.traits().is_chunked();
    if (comm.link == Link::kLocal && has_two_trips && collective.bytes() > 192 * kKiB) return false;
  }
  const auto shape = FitLowLatency(plan.chunks.length, comm.ranks - 1, comm);
  if (!shape) return false;
  plan.kernel = KernelFor(collective, comm, plan, Protocol::kLowLatency);
  if (!plan.kernel) return false;
  plan.tile = shape->tile;
  plan.blocks = shape->blocks;
  plan.thread_groups = 1;
  plan.threads = shape->threads;
  return true;
}

// The longest tile that the Simple protocol's buffers hold.
int64_t LongestTile(const Geometry& geometry, const CommShape& comm) {
  const int64_t slot_bytes = RoundDown(comm.layout.simple_buffer_bytes / comm.ranks, kLineBytes);
  return RoundDown(slot_bytes / geometry.packet_bytes, kWarp);
}

void PlanSimple(const Collective& collective, const CommShape& comm, int blocks, Plan& plan) {
  plan.kernel = KernelFor(collective, comm, plan, Protocol::kSimple);
  if (!plan.kernel) throw Error(collective.traits().target, " has no kernel for these options");
  const Geometry geometry = GeometryOf(collective);
  const int64_t channels = blocks * kMaxThreadGroups;
  const int64_t length = plan.chunks.length;
  const int ranks = comm.ranks;
  const int64_t in_flight = InFlight(comm);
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
  // Between GPUs, a much longer round leaves each direction idle while the other is busy.
  if (comm.link == Link::kPeer) {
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
  plan.discards = comm.link == Link::kLocal && rounds > 1 && 2 * ranks * in_flight > kUsableL2Bytes;
}

void MakeDirect(CollectiveKernel kernel, const CommShape& comm, Plan& plan) {
  if (plan.algorithm == Algorithm::kTwoShot) plan.algorithm = Algorithm::kDirect;
  plan.kernel = kernel;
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
  plan.thread_groups = 1;
  plan.threads = plan.tile + kWarp;  // a warp for the signals
  MakeDirect(KernelFor(collective, comm, plan, Protocol::kDirect), comm, plan);
}

// A plan that has only its algorithm and its chunks.
Plan Divided(const Collective& collective, const CommShape& comm, Algorithm shots) {
  const auto [unit_bytes, packet_bytes, threads, block_bytes] = GeometryOf(collective);
  const bool exact = collective.traits().is_chunked();
  if (collective.bytes() % (block_bytes * (exact ? comm.ranks : 1)) != 0) {
    throw Error("a call on ", collective.bytes(), " bytes is not made of ", block_bytes,
                "-byte units");
  }
  Plan plan{};
  plan.algorithm = shots;
  const int chunks = plan.algorithm == Algorithm::kOneShot ? 1 : comm.ranks;
  plan.chunks = Chunks::Cover(collective.bytes() / unit_bytes, chunks, exact ? 1 : kChunkAlignment);
  return plan;
}

}  // namespace

Plan MakePlan(const Collective& collective, const CommShape& comm) {
  Plan plan = Divided(collective, comm, ChooseShots(collective, comm));
  if (PlanLowLatency(collective, comm, plan)) return plan;
  if (IsDirect(collective, comm)) {
    // In one-shot, a rank would overwrite what its peers are reading.
    if (collective.in_place) plan = Divided(collective, comm, Algorithm::kTwoShot);
    PlanDirect(collective, comm, plan);
  } else {
    PlanSimple(collective, comm, StagingBlocks(collective, comm), plan);
  }
  return plan;
}

Plan MakeOverlappedPlan(const Collective& collective, const CommShape& comm, int blocks) {
  Plan plan = Divided(collective, comm, InChunks(collective));
  PlanSimple(collective, comm, blocks, plan);
  plan.blocks = blocks;
  if (IsDirect(collective, comm)) {
    MakeDirect(FindOverlappedDirectKernel(collective, comm.ranks), comm, plan);
  }
  return plan;
}

Plan MakeCombinedPlan(const Collective& collective, int arrays, int64_t length,
                      const CommShape& comm) {
  Plan plan{};
  plan.algorithm = InChunks(collective);
  plan.chunks = {length * comm.ranks, length};
  IsDirect(collective, comm) && arrays <= comm.layout.announced_arrays
      ? PlanDirect(collective, comm, plan)
      : PlanSimple(collective, comm, StagingBlocks(collective, comm), plan);
  return plan;
}

std::optional<FusedPlan> MakeFusedPlan(const Collective& collective, int64_t rows, int row_vectors,
                                       const CommShape& comm) {
  const int max_blocks = comm.layout.low_latency_blocks,
            max_threads = LowLatencyThreads(comm.ranks);
  if (collective.compression != Compression::kNone || max_blocks == 0) return {};
  const int64_t block_rows = CeilDiv(rows, max_blocks);
  const int64_t size = block_rows * row_vectors, slots = block_rows * RoundUp(row_vectors, kWarp);
  if (collective.algorithm == Algorithm::kDirect && IsDirect(collective, comm)) return {};
  if (IsPairwise(collective)) return {};
  Algorithm algorithm = ChooseShots(collective, comm);
  if (collective.algorithm == Algorithm::kAuto && size > max_threads) {
    algorithm = Algorithm::kTwoShot;
  }
  const int64_t chunk = CeilDiv(size, algorithm == Algorithm::kTwoShot ? comm.ranks : 1);
  if (slots > kMaxFusedVectors || chunk > max_threads) return {};
  const int64_t sent = CeilDiv(rows, block_rows) * chunk * kVectorBytes * (comm.ranks - 1);
  if (comm.link == Link::kHost && sent > LowLatencyLimit(comm)) return {};
  return FusedPlan{algorithm, static_cast<int>(CeilDiv(rows, block_rows)),
                   std::min<int>(slots + kWarp, max_threads), static_cast<int>(block_rows)};
}

}  // namespace jaxreduce::gpu
