#include "gpu/plan.h"

#include <algorithm>

namespace jaxreduce::gpu {
namespace {

constexpr int64_t kKiB = 1 << 10;
constexpr int64_t kMiB = 1 << 20;

constexpr int64_t kVectorsPerLine = 128 / kVectorBytes;

Algorithm ChooseAlgorithm(const Collective& collective, const Group& group) {
  if (collective.algorithm != Algorithm::kAuto) return collective.algorithm;
  const int ranks = group.ranks();
  // Over a link, a second trip costs more than extra bytes until the input is this large. Ranks on
  // one card share one L2 cache, where the extra bytes cost more.
  const int64_t over_link = ranks == 2 ? INT64_MAX : ranks <= 4 ? 512 * kKiB : 256 * kKiB;
  const int64_t on_one_card = ranks == 2 ? 512 * kKiB : ranks <= 4 ? 192 * kKiB : 96 * kKiB;
  const int64_t limit = group.local() ? on_one_card : over_link;
  return collective.bytes() < limit ? Algorithm::kOneShot : Algorithm::kTwoShot;
}

// As many blocks as have two warps' worth each: the work is all latency.
bool PlanEager(const Group& group, Plan& plan) {
  const int64_t length = plan.pieces.length;
  const int64_t max_blocks = group.layout().eager_blocks;
  const int64_t max_threads = EagerThreads(group.ranks());
  if (length > max_blocks * max_threads) return false;
  // Emptying the slots is half as much writing again, which outweighs a fence from here on.
  if (length * kVectorBytes * (group.ranks() - 1) > 800 * kKiB) return false;
  plan.protocol = Protocol::kEager;
  plan.tile = RoundUp(std::max<int64_t>(CeilDiv(length, max_blocks), 2 * kWarp), kWarp);
  plan.blocks = CeilDiv(length, plan.tile);
  plan.teams = 1;
  plan.threads = std::min<int64_t>(plan.tile + kWarp, max_threads);  // a warp for the signals
  return true;
}

void PlanStream(const Group& group, Plan& plan) {
  const Layout& layout = group.layout();
  const int64_t length = plan.pieces.length;
  const int ranks = group.ranks();
  // What a rank sends before it waits. A link needs 2 MiB to stay busy. More is better until the
  // buffers of all the ranks on a card overflow its L2 cache.
  const int64_t in_flight = !group.local() || ranks == 2 ? 4 * kMiB
                            : ranks <= 4                 ? 3 * kMiB
                                                         : 2 * kMiB;
  const int64_t wanted =
      CeilDiv(in_flight, int64_t{layout.channels()} * (ranks - 1) * kVectorBytes);
  const int64_t room = RoundDown(layout.stream_buffer_bytes / (ranks * kVectorBytes), kWarp);
  const int64_t even_share = CeilDiv(length, layout.channels());
  plan.protocol = Protocol::kStream;
  plan.tile = std::min(room, RoundUp(std::min(wanted, even_share), kWarp));
  plan.blocks = std::min<int64_t>(layout.blocks, CeilDiv(length, plan.tile));
  // While one team waits for its peers, the other keeps the SM busy.
  plan.teams = kMaxTeams;
  plan.threads = std::min<int64_t>(plan.tile, kMaxThreads / kMaxTeams);
}

}  // namespace

Plan MakePlan(const Collective& collective, const Group& group) {
  Plan plan{};
  plan.algorithm = ChooseAlgorithm(collective, group);
  const int pieces = plan.algorithm == Algorithm::kTwoShot ? group.ranks() : 1;
  plan.pieces = Pieces::Cover(collective.bytes() / kVectorBytes, pieces, kVectorsPerLine);
  if (!PlanEager(group, plan)) PlanStream(group, plan);
  return plan;
}

}  // namespace jaxreduce::gpu
