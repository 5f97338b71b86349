#include "gpu/collectives/plan.h"

#include <algorithm>

namespace jaxreduce::gpu {
namespace {

constexpr int64_t kKiB = 1 << 10;
constexpr int64_t kMiB = 1 << 20;

constexpr int64_t kUsableL2Bytes = 24 * kMiB;  // half of an H100's, which keeps much of it twice
constexpr int64_t kLeastInFlight = 2 * kMiB;   // from each rank, for NVLink to stay busy

constexpr int64_t kChunkAlignment = kLineBytes / kVectorBytes;

// Whether a call that does not take the low-latency protocol takes the direct one. A codec needs
// somewhere to put its codes.
bool IsDirect(const Collective& collective, const CommShape& comm) {
  if (comm.direct_gpus.none() || collective.compression != Compression::kNone) return false;
  if (collective.algorithm == Algorithm::kOneShot && collective.in_place) return false;
  return collective.algorithm == Algorithm::kDirect ||
         (collective.algorithm != Algorithm::kTwoShot && comm.has_fast_reads);
}

Algorithm ChooseShots(const Collective& collective, const CommShape& comm) {
  if (collective.traits().is_chunked() || collective.compression != Compression::kNone) {
    return Algorithm::kTwoShot;
  }
  if (collective.algorithm != Algorithm::kAuto) {
    return collective.algorithm == Algorithm::kOneShot ? Algorithm::kOneShot : Algorithm::kTwoShot;
  }
  // Between GPUs, a second trip costs more than the extra bytes until the input is this large.
  // Ranks on one GPU share one L2 cache, where the extra bytes cost more.
  const int ranks = comm.ranks;
  const int64_t between_gpus = ranks == 2 ? INT64_MAX : ranks <= 4 ? 512 * kKiB : 256 * kKiB;
  const int64_t pair = IsDirect(collective, comm) ? 3 * kMiB : 576 * kKiB;
  const int64_t on_one_gpu = ranks == 2 ? pair : ranks <= 4 ? 288 * kKiB : 96 * kKiB;
  const bool is_small = collective.bytes() < (comm.local ? on_one_gpu : between_gpus);
  return is_small ? Algorithm::kOneShot : Algorithm::kTwoShot;
}

CollectiveKernel KernelFor(const Collective& c, const CommShape& comm, const Plan& plan,
                           Protocol protocol) {
  const KernelKey key{plan.algorithm, protocol, c.dtype, c.compression, comm.ranks};
  return WithOperation(c.operation,
                       [&]<class Known>(Known) { return FindKernel<Known::value>(key); });
}

// The time is all latency, so it uses as many blocks as can have four warps of work each.
bool PlanLowLatency(const Collective& collective, const CommShape& comm, Plan& plan) {
  if (IsDirect(collective, comm)) {
    if (collective.algorithm == Algorithm::kDirect) return false;
    // On one GPU a trip is short, and two shots with their slots soon cost more than its fences.
    const bool has_two_trips =
        plan.algorithm == Algorithm::kTwoShot && !collective.traits().is_chunked();
    if (comm.local && has_two_trips && collective.bytes() > 192 * kKiB) return false;
  }
  const int64_t length = plan.chunks.length;
  const int64_t max_blocks = comm.layout.low_latency_blocks;
  const int64_t max_threads = LowLatencyThreads(comm.ranks);
  if (length > max_blocks * max_threads) return false;
  // Emptying the slots adds 50% to the writes. Above this size, that costs more than a fence.
  if (length * kVectorBytes * (comm.ranks - 1) > 800 * kKiB) return false;
  plan.kernel = KernelFor(collective, comm, plan, Protocol::kLowLatency);
  if (!plan.kernel) return false;
  plan.tile = RoundUp(
      std::max<int64_t>(CeilDiv(length, max_blocks), std::min<int64_t>(length, 4 * kWarp)), kWarp);
  plan.blocks = CeilDiv(length, plan.tile);
  plan.thread_groups = 1;
  plan.threads = std::min<int64_t>(plan.tile + kWarp, max_threads);  // a warp for the signals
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
  // What a rank sends before it waits. More is better until the buffers of all the ranks on a GPU
  // overflow its L2 cache.
  const int64_t in_flight = !comm.local || ranks == 2 ? 2 * kLeastInFlight : kLeastInFlight;
  auto tile_for = [&](int64_t bytes) {
    return CeilDiv(bytes, channels * (ranks - 1) * geometry.packet_bytes);
  };
  const int64_t room = LongestTile(geometry, comm);
  // Every thread group gets the same number of rounds, or the last round would leave most of them
  // idle.
  const int64_t share = CeilDiv(length, channels);
  int64_t wanted = share / tile_for(in_flight);
  // Between GPUs, a much longer round leaves each direction idle while the other is busy.
  if (!comm.local) {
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
  plan.discards = comm.local && rounds > 1 && 2 * ranks * in_flight > kUsableL2Bytes;
}

void MakeDirect(const Collective& collective, const CommShape& comm, Plan& plan) {
  if (plan.algorithm == Algorithm::kTwoShot) plan.algorithm = Algorithm::kDirect;
  plan.kernel = KernelFor(collective, comm, plan, Protocol::kDirect);
  plan.direct_gpus = comm.direct_gpus;
  plan.threads = std::min(plan.threads, kDirectThreads / plan.thread_groups);
}

// A tile is what a block loads at once, so that the blocks sweep over the buffers side by side.
void PlanDirect(const Collective& collective, const CommShape& comm, Plan& plan) {
  const int loads = collective.traits().is_reduction ? UnrolledRanks(comm.ranks) : 1;
  const int64_t longest =
      std::min<int64_t>(kDirectThreads * kDirectDepth / loads, LongestTile(kPlainGeometry, comm));
  const int64_t share = CeilDiv(plan.chunks.length, comm.layout.blocks);
  plan.tile = RoundUp(CeilDiv(share, CeilDiv(share, longest)), kWarp);
  plan.blocks = std::min<int64_t>(comm.layout.blocks, CeilDiv(plan.chunks.length, plan.tile));
  plan.thread_groups = 1;
  plan.threads = plan.tile + kWarp;  // a warp for the signals
  MakeDirect(collective, comm, plan);
}

// A plan that has only its algorithm and its chunks.
Plan Divided(const Collective& collective, const CommShape& comm, Algorithm shots) {
  const int unit_bytes = GeometryOf(collective).unit_bytes;
  const bool exact = collective.traits().is_chunked();
  if (collective.bytes() % (unit_bytes * (exact ? comm.ranks : 1)) != 0) {
    throw Error("a call on ", collective.bytes(), " bytes is not made of ", unit_bytes,
                "-byte units");
  }
  Plan plan{};
  plan.algorithm = shots;
  const int chunks = plan.algorithm == Algorithm::kTwoShot ? comm.ranks : 1;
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
    PlanSimple(collective, comm, comm.layout.blocks, plan);
  }
  return plan;
}

Plan MakeOverlappedPlan(const Collective& collective, const CommShape& comm, int blocks) {
  Plan plan = Divided(collective, comm, Algorithm::kTwoShot);
  PlanSimple(collective, comm, blocks, plan);
  plan.blocks = blocks;
  if (IsDirect(collective, comm)) MakeDirect(collective, comm, plan);
  return plan;
}

Plan MakeCombinedPlan(const Collective& collective, int arrays, int64_t length,
                      const CommShape& comm) {
  Plan plan{};
  plan.algorithm = Algorithm::kTwoShot;
  plan.chunks = {length * comm.ranks, length};
  IsDirect(collective, comm) && arrays <= comm.layout.announced_arrays
      ? PlanDirect(collective, comm, plan)
      : PlanSimple(collective, comm, comm.layout.blocks, plan);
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
  Algorithm algorithm = ChooseShots(collective, comm);
  if (collective.algorithm == Algorithm::kAuto && size > max_threads) {
    algorithm = Algorithm::kTwoShot;
  }
  const int64_t chunk = CeilDiv(size, algorithm == Algorithm::kTwoShot ? comm.ranks : 1);
  if (slots > kMaxFusedVectors || chunk > max_threads) return {};
  return FusedPlan{algorithm, static_cast<int>(CeilDiv(rows, block_rows)),
                   std::min<int>(slots + kWarp, max_threads), static_cast<int>(block_rows)};
}

}  // namespace jaxreduce::gpu
