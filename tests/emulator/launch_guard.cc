// LaunchGuard against the driver's lock. A thread for each device plays XLA, which launches without
// waiting for its kernels. Run it with EMULATOR_DRIVER_LOCK=1.
#include "gpu/collectives/launch_guard.h"

#include <algorithm>
#include <thread>

#include "emulator/driver.h"
#include "gpu/collectives/launch.h"
#include "gpu/comm/registry.h"
#include "platform/check.h"
#include "runner.h"

namespace jaxreduce::gpu {
namespace {

using namespace std::chrono_literals;

constexpr Collective kSum{Dtype::kFloat32, 4, {Algorithm::kOneShot, Protocol::kLowLatency}};
const Stream kStream = cudaStreamPerThread;

// A deadlock ends in this timeout. The mutant sets a short one.
std::chrono::nanoseconds timeout = Timeout();

struct Device {
  int id;
  int64_t run;
  std::vector<float> ones = std::vector<float>(kSum.count, 1);
  std::vector<float> sums = std::vector<float>(kSum.count, 2);

  // The device `slow` gets here when the others have gone as far as they can.
  void BeLateIf(int slow) const {
    if (id == slow) std::this_thread::sleep_for(100ms);
  }

  void CallNewLibrary(int slow) const {
    BeLateIf(slow);
    EmulatorLoadModule();
  }
};

// A call site on the pairs (0, 1), (2, 3) and so on.
class Site {
 public:
  explicit Site(int pairs) : guard_(Open(pairs), serial_, timeout) {}

  void Prologue(const Device& device) {
    if (const auto number = guard_.EnterRun(device.id / 2, device.id % 2, device.run)) {
      LaunchBeginRun(CommOf(device), *number, kStream);
    }
  }

  void MeetAlways(const Device& device) {
    guard_.MeetAlways(device.id / 2, device.id % 2, device.run);
  }

  void MeetIfCold(const Device& device) {
    guard_.MeetIfCold(device.id / 2, device.id % 2, device.run);
  }

  auto HoldOffLoading(const Device& device) { return guard_.HoldOffLoading(device.run); }

  void Sum(Device& device) {
    guard_.Launch(device.id / 2, device.id % 2, device.run, kStream, [&] {
      Launch(kSum, MakePlan(kSum, guard_.comm(device.id / 2).shape()), CommOf(device),
             device.ones.data(), device.sums.data(), kStream);
    });
  }

 private:
  static std::vector<std::shared_ptr<Communicator>> Open(int pairs) {
    std::vector<std::shared_ptr<Communicator>> opened;
    for (int i = 0; i < pairs; ++i)
      opened.push_back(OpenCommunicator({"peer", {2 * i, 2 * i + 1}}));
    return opened;
  }

  DeviceComm CommOf(const Device& device) const {
    return guard_.comm(device.id / 2).DeviceCommOf(device.id % 2, serial_, timeout);
  }

  static inline uint32_t count_ = 0;
  const uint32_t serial_ = ++count_;
  LaunchGuard guard_;
};

// Runs `program` once, and returns how often each device came to a host barrier.
int64_t Run(int devices, const std::function<void(Device&)>& program) {
  static int64_t runs = 0;
  const int64_t run = ++runs, before = HostBarrierCount();
  OnThreads(devices, [&](int id) {
    Check(cudaSetDevice(GpuOfOrdinal(id)), "can't use a GPU");
    Device device{id, run};
    const std::shared_ptr<void> finish(nullptr, [](void*) { cudaStreamSynchronize(kStream); });
    program(device);
    Synchronize(kStream, "a kernel failed");
    ThrowIfAnyGroupFailed();
    Expect(std::ranges::count(device.sums, 2) == kSum.count, "the right sum");
  });
  return (HostBarrierCount() - before) / devices;
}

// It comes first, because graph memory is reserved once in a process.
void GraphOfALoopsBody() {
  Site prologue(1), sum(1);
  Run(2, [&](Device& device) {
    prologue.Prologue(device);
    sum.Sum(device);
    device.BeLateIf(1);
    const emulator::Graph body(kStream, [&] { sum.Sum(device); });
    for (int turn = 1; turn < 4; ++turn) body.Launch(kStream);
  });
}

void LibraryAfterASum() {
  Site prologue(1), sum(1);
  Run(2, [&](Device& device) {
    prologue.Prologue(device);
    device.BeLateIf(1);
    sum.Sum(device);
    device.CallNewLibrary(-1);
  });
}

void LibraryBeforeASum() {
  Site prologue(1), sum(1);
  Run(2, [&](Device& device) {
    prologue.Prologue(device);
    device.CallNewLibrary(1);
    sum.Sum(device);
  });
}

void LibraryAfterALoop() {
  Site prologue(1), sum(1);
  Run(2, [&](Device& device) {
    prologue.Prologue(device);
    for (int turn = 0; turn < 5; ++turn) {
      device.BeLateIf(turn == 4 ? 1 : -1);
      sum.Sum(device);
    }
    device.CallNewLibrary(-1);
  });
}

// Device 1 is slow to launch, and device 2 still loads its program. That can happen in a warm run.
void AnotherGroupStillLoads() {
  Site prologue(2), sum(2);
  for (int run = 0; run < 4; ++run) {
    Run(4, [&](Device& device) {
      if (device.id == 2) device.CallNewLibrary(2);
      prologue.Prologue(device);
      for (int i = 0; i < 2; ++i) device.BeLateIf(1);
      sum.Sum(device);
    });
  }
}

// First the rank that launches late, and then the one that loads late, is the danger.
void LibraryBetweenGraphs() {
  Site prologue(1), sum(1), before(1), after(1);
  Run(2, [&](Device& device) {
    const emulator::Graph graph(kStream, [&] { sum.Sum(device); });
    prologue.Prologue(device);
    device.BeLateIf(1);
    graph.Launch(kStream);
    before.MeetIfCold(device);
    device.CallNewLibrary(1);
    after.MeetIfCold(device);
    graph.Launch(kStream);
  });
}

void BranchTakenLate() {
  Site prologue(1), before(1), after(1), sum(1);
  for (int run = 0; run < 4; ++run) {
    Run(2, [&](Device& device) {
      prologue.Prologue(device);
      before.MeetAlways(device);
      if (run == 3 && device.id == 1) device.CallNewLibrary(1);
      after.MeetAlways(device);
      sum.Sum(device);
    });
  }
}

// A warm run, in which device 1 launches late. `meanwhile` begins between the two launches.
void WarmRunBeside(const std::function<void()>& meanwhile,
                   const std::function<void(Device&)>& afterwards) {
  Site prologue(1), sum(1);
  for (int run = 0; run < 3; ++run) {
    std::jthread other;
    Run(2, [&](Device& device) {
      {
        const auto launching = prologue.HoldOffLoading(device);
        prologue.Prologue(device);
        if (run == 2 && device.id == 1) other = std::jthread(meanwhile);
        for (int i = 0; i < 2; ++i) device.BeLateIf(1);
        if (device.id == 0) device.BeLateIf(0);
        sum.Sum(device);
      }
      afterwards(device);
    });
  }
}

void AnotherThreadLoads() {
  auto load = [] {
    const Loading loading;
    std::this_thread::sleep_for(150ms);
    EmulatorLoadModule();
  };
  WarmRunBeside(load, [](Device&) {});
}

void RunWaitsForALoad() {
  Site prologue(1);
  std::atomic<bool> is_loading = true;
  const std::jthread loader([&, ticket = BeginLoading({})] {
    std::this_thread::sleep_for(100ms);
    is_loading = false;
    EndLoading(ticket);
  });
  Run(2, [&](Device& device) {
    const auto launching = prologue.HoldOffLoading(device);
    Expect(!is_loading, "no launch while another thread loads");
  });
}

// The run gets ahead of another thread's new program, which then starts on the same threads.
void AnotherProgramFollows() {
  const Loading loading({0, 1});
  WarmRunBeside([] {}, [](Device& device) { device.CallNewLibrary(-1); });
}

void WarmRunsMeetOnlyInThePrologue() {
  Site prologue(2), sum(2);
  const int64_t blocking_calls = EmulatorBlockingCalls();
  for (int expected : {7, 7, 1, 1}) {
    const int64_t barriers = Run(4, [&](Device& device) {
      prologue.Prologue(device);
      for (int turn = 0; turn < 3; ++turn) sum.Sum(device);
    });
    Expect(barriers == expected, Concat(expected, " barriers, not ", barriers));
  }
  Expect(EmulatorBlockingCalls() == blocking_calls, "no load and no allocation");
}

// One rank is already being profiled, and launches the call itself. The other replays its graph.
void RanksNoticeAProfilerApart() {
  Site prologue(1), sum(1);
  for (int run = 0; run < 4; ++run) {
    Run(2, [&](Device& device) {
      const emulator::Graph graph(kStream, [&] { sum.Sum(device); });
      prologue.Prologue(device);
      run == 3 && device.id == 0 ? sum.Sum(device) : graph.Launch(kStream);
    });
  }
}

// Each barrier that waited for the other group would take a second.
void OnlyOneGroupTakesABranch() {
  const auto usual = std::exchange(timeout, 2s);
  Site prologue(2), sum(2);
  timeout = usual;
  for (int run = 0; run < 400; ++run) {
    Run(4, [&](Device& device) {
      if (device.id >= 2) return;
      prologue.Prologue(device);
      for (int turn = 0; turn < (run == 0 ? 200 : 1); ++turn) sum.Sum(device);
    });
  }
}

}  // namespace
}  // namespace jaxreduce::gpu

int main(int argc, char** argv) {
  using namespace jaxreduce::gpu;
  return jaxreduce::RunTests(
      argc, argv,
      {{"graph_of_a_loops_body", GraphOfALoopsBody},
       {"library_after_a_sum", LibraryAfterASum},
       {"library_before_a_sum", LibraryBeforeASum},
       {"library_after_a_loop", LibraryAfterALoop},
       {"another_group_still_loads", AnotherGroupStillLoads},
       {"library_between_graphs", LibraryBetweenGraphs},
       {"branch_taken_late", BranchTakenLate},
       {"another_thread_loads", AnotherThreadLoads},
       {"run_waits_for_a_load", RunWaitsForALoad},
       {"another_program_follows", AnotherProgramFollows},
       {"warm_runs_meet_only_in_the_prologue", WarmRunsMeetOnlyInThePrologue},
       {"ranks_notice_a_profiler_apart", RanksNoticeAProfilerApart},
       {"only_one_group_takes_a_branch", OnlyOneGroupTakesABranch}});
}
