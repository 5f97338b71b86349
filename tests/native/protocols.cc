// Tests of the signalling that need more control than JAX gives. tests/native/test_protocols.py
// runs this.
#include <random>
#include <string>
#include <thread>

#include "rig.h"
#include "runner.h"

namespace jaxreduce::gpu {
namespace {

using namespace std::chrono_literals;

// The emulator gets smaller and fewer calls, and more time for a rank to arrive.
constexpr int64_t kMaxBytes = kEmulated ? 512 << 10 : 8 << 20;
constexpr auto kShortTimeout = kEmulated ? 500ms : 100ms;

// A call for each kernel, when there are four ranks.
const Collective kEveryKernel[] = {
    {Dtype::kBFloat16, 2048, Algorithm::kOneShot},
    {Dtype::kFloat32, 8192, Algorithm::kTwoShot},
    {Dtype::kFloat16, kMaxBytes / 2, Algorithm::kOneShot},
    {Dtype::kFloat32, kMaxBytes / 4, Algorithm::kTwoShot},
    {Dtype::kBFloat16, kMaxBytes / 8, Algorithm::kAuto, Compression::kQ6},
    {.dtype = Dtype::kFloat32, .count = 8192, .operation = Operation::kReduceScatter},
    {.dtype = Dtype::kFloat32, .count = kMaxBytes / 8, .operation = Operation::kReduceScatter},
    {.dtype = Dtype::kFloat16, .count = kMaxBytes / 8, .operation = Operation::kAllGather}};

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

void CheckedCall(Rig& rig, int rank, const Collective& collective, uint32_t seed) {
  rig.Fill(rank, collective, {seed});
  rig.Run(rank, collective, seed);
  rig.Verify(rank, collective, {seed});
}

// Mostly small, so that there can be many.
Collective RandomCollective(std::mt19937& random, int ranks) {
  Collective c{static_cast<Dtype>(random() % 3), 0, static_cast<Algorithm>(random() % 3)};
  if (random() % 2) c.operation = static_cast<Operation>(random() % 3);
  if (c.operation != Operation::kAllGather && random() % 3 == 0) {
    c.compression = kCodecs[random() % std::size(kCodecs)];
  }
  const int64_t step =
      GeometryOf(c).unit_bytes * (c.operation == Operation::kAllReduce ? 1 : ranks);
  const int64_t most = kMaxBytes >> (random() % 16 ? 3 + random() % 14 : 0);
  c.count = (1 + random() % std::max<int64_t>(most / step, 1)) * step / SizeOf(c.dtype);
  return c;
}

void RandomCalls(Rig& rig, int calls) {
  std::mt19937 random(rig.ranks());
  for (int call = 0; call < calls; ++call) {
    const Collective collective = RandomCollective(random, rig.ranks());
    const bool barrier = random() % 16 == 0;
    for (int rank = 0; rank < rig.ranks(); ++rank) {
      CheckedCall(rig, rank, collective, call);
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

void HostMemory() {
  Rig rig(3, kMaxBytes, {.transport = &kPinnedHost});
  RandomCalls(rig, kEmulated ? 60 : 200);
}

void SmallWorkspaces() {
  for (int64_t bytes : {64 << 10, 100'000, 3 << 20}) {
    for (int ranks : {2, 7, 8}) {
      Rig rig(ranks, kMaxBytes, {.workspace_bytes = bytes});
      RandomCalls(rig, 40);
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

void PeerNeverCalls() {
  for (const Collective& collective : kEveryKernel) {
    Rig rig(4, kMaxBytes);
    rig.timeout = kShortTimeout;
    for (int rank : {0, 1, 3}) CheckedCall(rig, rank, collective, 1);
    Expect(rig.TakeTally().nans == 3 * Results(collective), "only NaN after the timeout");
    ExpectFailure(rig, "rank 2 (device 2) did not arrive");

    rig.timeout = 1h;  // later calls must not wait again
    for (int rank : {0, 1, 3}) CheckedCall(rig, rank, collective, 2);
    Expect(rig.TakeTally().nans == 3 * Results(collective), "only NaN from a failed group");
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
                              {"small_workspaces", SmallWorkspaces},
                              {"first_call_with_a_late_rank", FirstCallWithALateRank},
                              {"peer_never_calls", PeerNeverCalls},
                              {"peer_in_a_different_call", PeerInADifferentCall},
                              {"peer_in_a_later_run", PeerInALaterRun},
                              {"two_calls_at_once", TwoCallsAtOnce},
                              {"barrier_traps", BarrierTraps}});
}
