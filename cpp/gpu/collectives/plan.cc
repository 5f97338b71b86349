#include "gpu/collectives/plan.h"

#include <algorithm>

namespace jaxreduce::gpu {
namespace {

constexpr int64_t kKiB = 1 << 10;
constexpr int64_t kMiB = 1 << 20;

constexpr int64_t kUsableL2Bytes = 24 * kMiB;  // half of an H100's, which keeps much of it twice
constexpr int64_t kLeastInFlight = 2 * kMiB;   // from each rank, for NVLink to stay busy

constexpr int64_t kPieceAlignment = kLineBytes / kVectorBytes;

Algorithm ChooseAlgorithm(const Collective& collective, const Group& group) {
  if (collective.operation != Operation::kAllReduce ||
      collective.compression != Compression::kNone) {
    return Algorithm::kTwoShot;
  }
  if (collective.algorithm != Algorithm::kAuto) return collective.algorithm;
  return DefaultAlgorithm(collective.bytes(), group.ranks(), group.local());
}

// As many blocks as have four warps' worth each: the work is all latency.
bool PlanEager(const Group& group, Plan& plan) {
  const int64_t length = plan.pieces.length;
  const int64_t max_blocks = group.layout().eager_blocks;
  const int64_t max_threads = EagerThreads(group.ranks());
  if (length > max_blocks * max_threads) return false;
  // Emptying the slots is half as much writing again, which outweighs a fence from here on.
  if (length * kVectorBytes * (group.ranks() - 1) > 800 * kKiB) return false;
  plan.protocol = Protocol::kEager;
  plan.tile = RoundUp(
      std::max<int64_t>(CeilDiv(length, max_blocks), std::min<int64_t>(length, 4 * kWarp)), kWarp);
  plan.blocks = CeilDiv(length, plan.tile);
  plan.teams = 1;
  plan.threads = std::min<int64_t>(plan.tile + kWarp, max_threads);  // a warp for the signals
  return true;
}

void PlanStream(const Geometry& geometry, const Group& group, int blocks, Plan& plan) {
  const Layout& layout = group.layout();
  const int64_t channels = blocks * kMaxTeams;
  const int64_t length = plan.pieces.length;
  const int ranks = group.ranks();
  // What a rank sends before it waits. More is better until the buffers of all the ranks on a card
  // overflow its L2 cache.
  const int64_t in_flight = !group.local() || ranks == 2 ? 2 * kLeastInFlight : kLeastInFlight;
  auto tile_for = [&](int64_t bytes) {
    return CeilDiv(bytes, channels * (ranks - 1) * geometry.packet_bytes);
  };
  const int64_t slot_bytes = RoundDown(layout.stream_buffer_bytes / ranks, kLineBytes);
  const int64_t room = RoundDown(slot_bytes / geometry.packet_bytes, kWarp);
  // Every team gets the same number of rounds, or the last round would leave most of them idle.
  const int64_t share = CeilDiv(length, channels);
  int64_t wanted = share / tile_for(in_flight);
  // On a link, a round that is much longer leaves each direction idle while the other is busy.
  if (!group.local())
    wanted = std::min(CeilDiv(share, tile_for(in_flight)), share / tile_for(kLeastInFlight));
  const int64_t rounds = std::max({int64_t{1}, wanted, CeilDiv(share, room)});
  plan.protocol = Protocol::kStream;
  plan.tile = RoundUp(CeilDiv(share, rounds), kWarp);
  plan.teams = kMaxTeams;
  // While one team waits for its peers, the other keeps the SM busy. In a single short round they
  // would wait together, and only double the signals.
  if (rounds == 1 && 2 * plan.tile <= std::min<int64_t>(room, geometry.threads / 2)) {
    plan.teams = 1;
    plan.tile *= 2;
  }
  plan.blocks = std::min<int64_t>(blocks, CeilDiv(length, plan.tile));
  const int64_t passes = CeilDiv(plan.tile, geometry.threads / kMaxTeams);
  plan.threads = RoundUp(CeilDiv(plan.tile, passes), kWarp);
  plan.discards = group.local() && rounds > 1 && 2 * ranks * in_flight > kUsableL2Bytes;
}

Pieces Divide(const Collective& collective, Algorithm algorithm, int unit_bytes, int ranks) {
  const bool exact = collective.operation != Operation::kAllReduce;
  if (collective.bytes() % (unit_bytes * (exact ? ranks : 1)) != 0) {
    throw Error("a call on ", collective.bytes(), " bytes is not made of ", unit_bytes,
                "-byte units");
  }
  return Pieces::Cover(collective.bytes() / unit_bytes,
                       algorithm == Algorithm::kTwoShot ? ranks : 1, exact ? 1 : kPieceAlignment);
}

}  // namespace

Algorithm DefaultAlgorithm(int64_t bytes, int ranks, bool one_card) {
  // Over a link, a second trip costs more than extra bytes until the input is this large. Ranks on
  // one card share one L2 cache, where the extra bytes cost more.
  const int64_t over_link = ranks == 2 ? INT64_MAX : ranks <= 4 ? 512 * kKiB : 256 * kKiB;
  const int64_t on_one_card = ranks == 2 ? 512 * kKiB : ranks <= 4 ? 256 * kKiB : 96 * kKiB;
  return bytes < (one_card ? on_one_card : over_link) ? Algorithm::kOneShot : Algorithm::kTwoShot;
}

Plan MakePlan(const Collective& collective, const Group& group) {
  const Geometry geometry = GeometryOf(collective.compression, SizeOf(collective.dtype));
  Plan plan{};
  plan.algorithm = ChooseAlgorithm(collective, group);
  plan.pieces = Divide(collective, plan.algorithm, geometry.unit_bytes, group.ranks());
  // The eager protocol reserves a NaN, which neither codes nor gathered bytes can spare.
  const bool floats =
      collective.compression == Compression::kNone && collective.operation != Operation::kAllGather;
  if (!floats || !PlanEager(group, plan)) PlanStream(geometry, group, group.layout().blocks, plan);
  return plan;
}

Plan MakeMoverPlan(const Collective& collective, const Group& group) {
  // An eighth of a whole card, to fill NVLink; the least that keeps the matmul's pairs of SMs
  // intact, on a part of one.
  const int blocks = std::min(group.sms() >= 64 ? 16 : 2, group.layout().blocks);
  Plan plan = MakePlan(collective, group);
  PlanStream(GeometryOf(collective.compression, SizeOf(collective.dtype)), group, blocks, plan);
  plan.blocks = blocks;
  return plan;
}

std::optional<FusedPlan> MakeFusedPlan(const Collective& collective, int64_t rows, int row_vectors,
                                       const Group& group) {
  const int max_blocks = group.layout().eager_blocks, max_threads = EagerThreads(group.ranks());
  if (collective.compression != Compression::kNone || max_blocks == 0) return {};
  const int64_t block_rows = CeilDiv(rows, max_blocks);
  const int64_t size = block_rows * row_vectors, slots = block_rows * RoundUp(row_vectors, kWarp);
  Algorithm algorithm = ChooseAlgorithm(collective, group);
  if (collective.algorithm == Algorithm::kAuto && size > max_threads)
    algorithm = Algorithm::kTwoShot;
  const int64_t piece = CeilDiv(size, algorithm == Algorithm::kTwoShot ? group.ranks() : 1);
  if (slots > kMaxFusedVectors || piece > max_threads) return {};
  return FusedPlan{algorithm, static_cast<int>(CeilDiv(rows, block_rows)),
                   std::min<int>(slots + kWarp, max_threads), static_cast<int>(block_rows)};
}

}  // namespace jaxreduce::gpu
