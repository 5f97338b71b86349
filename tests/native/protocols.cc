// Tests of the signalling that need more control than JAX gives. tests/native/test_protocols.py
// runs this.
#include <set>
#include <string>
#include <thread>

#include "fused_sums.h"
#include "random_calls.h"
#include "runner.h"

namespace jaxreduce::gpu {
namespace {

using namespace std::chrono_literals;

// The emulator gets smaller and fewer calls, and more time for a rank to arrive.
constexpr int64_t kMaxBytes = kEmulated ? 512 << 10 : 8 << 20;
constexpr auto kShortTimeout = kEmulated ? 500ms : 100ms;

Collective Of(Operation operation, int64_t bytes, Method method) {
  return {Dtype::kFloat32, bytes / 4, method, Compression::kNone, operation};
}

// A call for each kernel of the direct protocol, and for every kernel, when there are four ranks.
const std::vector<Collective> kDirectKernels = {
    Of(Operation::kAllReduce, kMaxBytes, kDirect),
    Of(Operation::kReduceScatter, kMaxBytes / 2, kDirect),
    Of(Operation::kAllGather, kMaxBytes / 4, kDirect)};

const std::vector<Collective> kEveryKernel = [] {
  std::vector<Collective> calls = {
      {Dtype::kBFloat16, 2048, kOneShots[0]},
      {.dtype = Dtype::kFloat16, .count = kMaxBytes / 2, .method = kOneShots[1], .in_place = true},
      {Dtype::kBFloat16, kMaxBytes / 8, kStaged, Compression::kQ6}};
  for (Operation operation : kOperations) {
    calls.insert(calls.end(), {Of(operation, 32 << 10, kSmall), Of(operation, kMaxBytes, kStaged)});
  }
  for (Operation operation : kOperations) {
    calls.push_back(Of(operation, 32 << 10, kPairwise));
  }
  calls.insert(calls.end(), kDirectKernels.begin(), kDirectKernels.end());
  return calls;
}();

// How many values a rank gets back.
uint64_t Results(const Collective& c) { return c.result_count(4); }

void ExpectAllRight(Rig& rig) {
  const Tally tally = rig.TakeTally();
  rig.comm().ThrowIfFailed();
  Expect(tally.wrong + tally.nans == 0, Concat("no wrong value, found ", tally.wrong + tally.nans));
}

void ExpectFailure(Rig& rig, const std::string& words) {
  ExpectError([&] { rig.comm().ThrowIfFailed(); }, words);
}

void RandomCalls(Rig& rig, int calls) {
  std::mt19937 random(rig.ranks());
  RoundTrips trips(rig, kMaxBytes);
  for (int call = 0; call < calls; ++call) {
    const RandomCall drawn(random, rig.shape(), kMaxBytes);
    const bool barrier = random() % 16 == 0;
    for (int rank = 0; rank < rig.ranks(); ++rank) {
      drawn.Run(rig, trips, rank, call);
      if (barrier) LaunchBarrier(rig.comm().DeviceCommOf(rank, 0, rig.timeout), rig.stream(rank));
    }
  }
  ExpectAllRight(rig);
}

void RandomDelays() {
  for (int ranks = 2; ranks <= kMaxRanks; ++ranks) {
    Rig rig(ranks, kMaxBytes);
    RandomCalls(rig, kEmulated ? 100 : 1500);
  }
}

void EpochsWrap() {
  for (uint32_t first_epoch : {(1u << 31) - 20, 0u - 20}) {
    Rig rig(4, kMaxBytes, {.first_epoch = first_epoch});
    RandomCalls(rig, kEmulated ? 60 : 200);
  }
}

// Each rank needs an SM, and an emulated GPU may have fewer than kMaxRanks.
void HostMemory() {
  for (int ranks : {2, 3, std::min(kMaxRanks, SmCount(0))}) {
    Rig rig(ranks, kMaxBytes, {.transport = &HostTransport()});
    RandomCalls(rig, kEmulated ? 30 : 200);
  }
}

// The small workspace makes each call take many rounds.
void PairwiseCalls() {
  for (int ranks : {3, 4}) {
    Rig rig(ranks, kMaxBytes, {.workspace_bytes = 128 << 10});
    uint32_t seed = 0;
    for (Operation operation : kOperations) {
      const Collective call = Of(operation, ranks * (48 << 10), kPairwise);
      Expect(MakePlan(call, rig.shape()).algorithm == Algorithm::kPairwise, "a pairwise plan");
      for (int rank = 0; rank < ranks; ++rank) CheckedCall(rig, rank, call, seed);
      ++seed;
    }
    ExpectAllRight(rig);
  }
}

void SmallWorkspaces() {
  for (int64_t bytes : {64 << 10, 100'000, 3 << 20}) {
    for (int ranks : {2, 7, 8}) {
      Rig rig(ranks, kMaxBytes, {.workspace_bytes = bytes});
      RandomCalls(rig, 40);
    }
  }
  const Rig rig(8, kVectorBytes, {.workspace_bytes = 64 << 10});
  const Collective lossless{Dtype::kFloat32, 1024, kStaged, Compression::kLossless};
  ExpectError([&] { MakePlan(lossless, rig.shape()); }, "too small for this codec");
}

void TheListHasEveryKernel() {
  const Rig rig(4, kVectorBytes);
  std::set<CollectiveKernel> kernels;
  for (const Collective& c : kEveryKernel) kernels.insert(MakePlan(c, rig.shape()).kernel);
  Expect(kernels.size() == kEveryKernel.size(), "a different kernel for each call");
}

// Each word is one of those that the low-latency protocol reserves, or is next to them.
void GathersKeepEveryBit() {
  constexpr int kRanks = 3, kWords = 1024;
  Rig rig(kRanks, kMaxBytes);
  std::mt19937 random;
  for (int call = 0; call < 4; ++call) {
    std::vector<uint32_t> all(kRanks * kWords), gathered(all.size());
    for (uint32_t& word : all) word = ~(random() % 4);
    for (int rank = 0; rank < kRanks; ++rank) {
      Copy(rig.input(rank), &all[rank * kWords], 4 * kWords);
    }
    for (int rank = 0; rank < kRanks; ++rank) {
      rig.Run(rank, Of(Operation::kAllGather, 4 * all.size(), kSmall));
    }
    ExpectAllRight(rig);
    for (int rank = 0; rank < kRanks; ++rank) {
      Copy(gathered.data(), rig.output(rank), 4 * all.size());
      Expect(gathered == all, "the same bits");
    }
  }
}

// The low half of each term is a pattern that the low-latency protocol reserves, or is next to
// them. The terms nearly cancel, so their last bits decide the sum. The right one is the host's.
void Float64SumsKeepEveryBit() {
  constexpr int kRanks = 4, kValues = 1024;
  Rig rig(kRanks, kMaxBytes);
  std::mt19937 random;
  for (Method method : {kOneShots[0], kOneShots[1], kOneShots[2], kStaged, kDirect, kPairwise}) {
    std::vector<double> terms(kValues), sums(kValues), found(kValues);
    for (int rank = 0; rank < kRanks; ++rank) {
      for (int i = 0; i < kValues; ++i) {
        terms[i] = BitCast<double>(0x3fffffffffffffff - random() % 4) * (rank % 2 ? -1 : 1);
        sums[i] += terms[i];
      }
      Copy(rig.input(rank), terms.data(), 8 * kValues);
    }
    for (int rank = 0; rank < kRanks; ++rank) rig.Run(rank, {Dtype::kFloat64, kValues, method});
    ExpectAllRight(rig);
    for (int rank = 0; rank < kRanks; ++rank) {
      Copy(found.data(), rig.output(rank), 8 * kValues);
      Expect(found == sums, "the same bits");
    }
  }
}

void PeerMissesAFloat64Sum() {
  for (Method method : {kOneShots[0], kStaged, kDirect}) {
    Rig rig(2, kMaxBytes);
    rig.timeout = kShortTimeout / 4;
    std::vector<double> found(1024);
    rig.Run(0, {Dtype::kFloat64, std::ssize(found), method});
    rig.TakeTally();
    ExpectFailure(rig, "rank 1 (device 1) did not arrive");
    Copy(found.data(), rig.output(0), 8 * found.size());
    Expect(std::ranges::all_of(found, [](double x) { return x != x; }), "only NaN");
  }
}

// No branch of these kernels depends on what a peer sent, so a race shows only as a wrong value.
void StagedCallsInARow() {
  Rig rig(4, kMaxBytes);
  for (int call = 0; call < (kEmulated ? 6 : 60); ++call) {
    const Collective collective = Of(kOperations[call % 3], kMaxBytes, kStaged);
    for (int rank = 0; rank < 4; ++rank) CheckedCall(rig, rank, collective, call);
  }
  ExpectAllRight(rig);
}

// Each rank overwrites its buffers as soon as its call has ended.
void DirectCallsInARow() {
  Rig rig(4, kMaxBytes);
  const int64_t lent = DirectLaunches().first;
  constexpr int kCalls = 30;
  for (int call = 0; call < kCalls; ++call) {
    for (int rank = 0; rank < 4; ++rank) CheckedCall(rig, rank, kDirectKernels[call % 3], call);
  }
  ExpectAllRight(rig);
  Expect(DirectLaunches().first == lent + 4 * kCalls, "every launch to lend its buffers");
}

// They take turns with plain calls in the same channels and slots, across the epochs' wrap.
void FusedSumsInARow() {
  for (int ranks = 2; ranks <= std::min(kMaxRanks, SmCount(0)); ++ranks) {
    // As if there were more ranks, so that a block has several rows.
    Rig rig(ranks, 64 << 10, {.first_epoch = 0u - 4}, ranks % 2 ? SmCount(0) / 2 : 0);
    const FusedSums fused(rig);
    std::mt19937 random(ranks);
    for (int call = 0; call < (kEmulated ? 6 : 300); ++call) {
      FusedForm form{.rows = 5, .width = 2056};  // several warps reduce each row
      if (call) form = FusedForm::Random(random, rig.shape(), kEmulated ? 640 : 4096);
      const Collective plain = Of(kOperations[random() % 3], ranks * (4 << 10), kSmall);
      const bool is_mixed = random() % 2;
      for (int rank = 0; rank < ranks; ++rank) {
        fused.Run(rank, form, call);
        if (is_mixed) CheckedCall(rig, rank, plain, call);
      }
    }
    ExpectAllRight(rig);
  }
}

// A call with every step, whose second matmul has a block for each of a rank's SMs.
FusedForm WholeFusedSum(const Rig& rig, int rows, Method method) {
  return {.rows = rows,
          .width = 24,
          .depth = 24,
          .columns = {kSkinnyColumns * std::min(rig.shape().sms, 40)},
          .activates = true,
          .prefetches = true,
          .method = method};
}

// The matmuls that have started early must leave the late rank an SM. Among 132 SMs, they may start
// early with 10 rows and no more.
void FusedSumWithALateRank() {
  Rig rig(4, kVectorBytes);
  const FusedSums fused(rig);
  for (int rows : {1, 10, 33}) {
    const FusedForm form = WholeFusedSum(rig, rows, rows == 1 ? kOneShots[0] : kSmall);
    for (int rank : {3, 0, 2}) fused.Run(rank, form, rows);
    std::this_thread::sleep_for(50ms);
    fused.Run(1, form, rows);
    ExpectAllRight(rig);
  }
}

void PeerMissesAFusedSum() {
  for (Method method : {kOneShots[0], kSmall}) {
    Rig rig(4, kVectorBytes);
    const FusedSums fused(rig);
    const FusedForm form = WholeFusedSum(rig, 5, method);
    rig.timeout = kShortTimeout;
    for (int rank : {0, 1, 3}) fused.Run(rank, form, 1);
    Expect(rig.TakeTally().nans == 3 * form.Results(), "only NaN after the timeout");
    ExpectFailure(rig, "rank 2 (device 2) did not arrive");

    rig.timeout = 1h;  // later calls must not wait again
    fused.Run(2, form, 1);
    const Tally late = rig.TakeTally();
    // In one shot, its peers have sent all that it needs.
    const bool is_whole = method.algorithm == Algorithm::kOneShot && late.nans == 0;
    Expect(late.wrong == 0 && (is_whole || late.nans == form.Results()),
           "right values or only NaN");
    for (int rank : {0, 1, 3}) fused.Run(rank, form, 2);
    Expect(rig.TakeTally().nans == 3 * form.Results(), "only NaN from a failed group");
  }
}

void OneRankCannotLend() {
  for (bool output : {false, true}) {
    Rig rig(4, kMaxBytes);
    rig.Move(2, output, Allocate(kMaxBytes, Placement::kPinnedHost, "a buffer"));
    const int64_t refused = DirectLaunches().second;
    for (const Collective& collective : kDirectKernels) {
      for (int rank = 0; rank < 4; ++rank) CheckedCall(rig, rank, collective, 1);
    }
    ExpectAllRight(rig);
    Expect(DirectLaunches().second == refused + 3, "one rank to refuse in each call");
    RandomCalls(rig, 20);
  }
}

// It comes around the time that its peers give up, and at last long after that.
void LateRankTouchesNothing() {
  constexpr int kTries = kEmulated ? 2 : 24;
  for (const Collective& collective : kDirectKernels) {
    for (int i = 0; i <= kTries; ++i) {
      Rig rig(4, kMaxBytes);
      rig.timeout = 20ms;
      rig.Fill(2, collective, {1});
      for (int rank : {0, 1, 3}) CheckedCall(rig, rank, collective, 1);
      i < kTries ? std::this_thread::sleep_for(19ms + 6000us * i / kTries)
                 : Check(cudaDeviceSynchronize(), "a kernel failed");
      rig.Run(2, collective, 1);
      rig.Verify(2, collective, {1});
      const Tally tally = rig.TakeTally();
      Expect(tally.wrong == 0, "right values or NaN");
      // Verify has left a wrong value everywhere.
      for (int rank : {0, 1, 3}) rig.Verify(rank, collective, {1});
      Expect(rig.TakeTally().wrong == 3 * Results(collective), "no write after a call's end");
      Expect(i < kTries || tally.nans == 4 * Results(collective), "only NaN");
    }
  }
}

void FirstCallWithALateRank() {
  for (const Collective& collective : kEveryKernel) {
    Rig rig(4, kMaxBytes);
    for (int rank : {3, 0, 2}) CheckedCall(rig, rank, collective, 1);
    std::this_thread::sleep_for(50ms);
    CheckedCall(rig, 1, collective, 1);
    ExpectAllRight(rig);
  }
}

void ExpectTimeouts(const Transport& transport, std::span<const Collective> calls) {
  for (const Collective& collective : calls) {
    Rig rig(4, kMaxBytes, {.transport = &transport});
    rig.timeout = kShortTimeout;
    for (int rank : {0, 1, 3}) CheckedCall(rig, rank, collective, 1);
    Expect(rig.TakeTally().nans == 3 * Results(collective), "only NaN after the timeout");
    ExpectFailure(rig, "rank 2 (device 2) did not arrive");

    rig.timeout = 1h;  // later calls must not wait again
    for (int rank : {0, 1, 3}) CheckedCall(rig, rank, collective, 2);
    Expect(rig.TakeTally().nans == 3 * Results(collective), "only NaN from a failed group");
  }
}

void PeerNeverCalls() {
  ExpectTimeouts(PeerTransport(), kEveryKernel);
  ExpectTimeouts(HostTransport(), std::span(kEveryKernel).first(3));
}

void PeerNeverExchanges() {
  const Collective& sum = kEveryKernel[0];
  for (Trip trip : kTrips) {
    for (Method method : {kSmall, kDirect}) {
      Rig rig(2, kMaxBytes);
      RoundTrips trips(rig, kMaxBytes);
      rig.timeout = kShortTimeout / 4;
      trips.Run(trip, {.method = method, .dtype = sum.dtype}, 0, rig.output(0), 6 << 10,
                kVectorBytes);
      rig.Verify(0, sum, {1});
      Expect(rig.TakeTally().nans == Results(sum), "only NaN after the timeout");
      ExpectFailure(rig, "rank 1 (device 1) did not arrive");
    }
  }
}

void PeerInADifferentCall() {
  for (const Collective& usual : kEveryKernel) {
    for (const Collective& odd : kEveryKernel) {
      Rig rig(4, kMaxBytes);
      rig.timeout = 1h;
      for (int rank : {0, 2, 3}) CheckedCall(rig, rank, usual, 1);
      CheckedCall(rig, 1, odd, 2);
      Expect(rig.TakeTally().nans == 3 * Results(usual) + Results(odd), "only NaN");
      ExpectFailure(rig, "in a different call");
    }
  }
}

void PeerInALaterRun() {
  Rig rig(2, kMaxBytes);
  const Collective& collective = kEveryKernel[0];
  for (int rank : {0, 1}) {
    LaunchBeginRun(rig.comm().DeviceCommOf(rank, 0, rig.timeout), 7 + rank, rig.stream(rank));
    CheckedCall(rig, rank, collective, 1);
  }
  Expect(rig.TakeTally().nans == 2 * Results(collective), "only NaN");
  ExpectFailure(rig, "in a different call");
}

void TwoCallsAtOnce() {
  Rig rig(2, kMaxBytes);
  const Collective& collective = kEveryKernel[0];
  CheckedCall(rig, 0, collective, 1);
  std::this_thread::sleep_for(20ms);
  // Rank 0 again, on the other stream, while its first call still waits.
  Launch(collective, MakePlan(collective, rig.shape()), rig.comm().DeviceCommOf(0, 2, rig.timeout),
         rig.input(1), rig.output(1), rig.stream(1));
  rig.Verify(1, collective, {2});
  Expect(rig.TakeTally().nans == 2 * Results(collective), "only NaN");
  ExpectFailure(rig, "rank 0 (device 0) ran two calls at once");
}

// Last, because a trap ends the process's use of the GPU.
void BarrierTraps() {
  Rig rig(2, kMaxBytes);
  LaunchBarrier(rig.comm().DeviceCommOf(0, 1, 50ms), rig.stream(0));
  Expect(cudaDeviceSynchronize() != cudaSuccess, "a trap");
  ExpectFailure(rig, "rank 1 (device 1) did not arrive");
}

}  // namespace
}  // namespace jaxreduce::gpu

int main(int argc, char** argv) {
  using namespace jaxreduce::gpu;
  ConfigureDriver();
  return jaxreduce::RunTests(argc, argv,
                             {{"random_delays", RandomDelays},
                              {"epochs_wrap", EpochsWrap},
                              {"host_memory", HostMemory},
                              {"pairwise", PairwiseCalls},
                              {"small_workspaces", SmallWorkspaces},
                              {"the_list_has_every_kernel", TheListHasEveryKernel},
                              {"gathers_keep_every_bit", GathersKeepEveryBit},
                              {"float64_sums_keep_every_bit", Float64SumsKeepEveryBit},
                              {"peer_misses_a_float64_sum", PeerMissesAFloat64Sum},
                              {"staged_calls_in_a_row", StagedCallsInARow},
                              {"direct_calls_in_a_row", DirectCallsInARow},
                              {"fused_sums_in_a_row", FusedSumsInARow},
                              {"fused_sum_with_a_late_rank", FusedSumWithALateRank},
                              {"peer_misses_a_fused_sum", PeerMissesAFusedSum},
                              {"one_rank_cannot_lend", OneRankCannotLend},
                              {"late_rank_touches_nothing", LateRankTouchesNothing},
                              {"first_call_with_a_late_rank", FirstCallWithALateRank},
                              {"peer_never_calls", PeerNeverCalls},
                              {"peer_never_exchanges", PeerNeverExchanges},
                              {"peer_in_a_different_call", PeerInADifferentCall},
                              {"peer_in_a_later_run", PeerInALaterRun},
                              {"two_calls_at_once", TwoCallsAtOnce},
                              {"barrier_traps", BarrierTraps}});
}
