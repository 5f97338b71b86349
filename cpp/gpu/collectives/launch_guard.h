// Keeps a process's ranks from deadlocking in the driver.
//
// To load a module or to allocate, the driver waits for running kernels, and meanwhile blocks the
// launches on all of the process's GPUs. If a running kernel waits for one of those launches, it
// never ends. XLA does such work when a run begins, and its libraries do at their first call. So
// no thread may be in XLA's new code while only some of a collective's kernels have been launched.
// Other processes have their own driver, and take no part.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "gpu/collectives/control.h"
#include "gpu/comm/host_barrier.h"
#include "gpu/comm/load_lock.h"
#include "gpu/comm/warm_up.h"
#include "platform/runtime.h"

namespace jaxreduce::gpu {

// For one call site. `group` is an index into its communicators.
class LaunchGuard {
 public:
  LaunchGuard(const std::vector<std::shared_ptr<Communicator>>& communicators, uint32_t site,
              std::chrono::nanoseconds timeout)
      : groups_(communicators.size()), site_(site), timeout_(timeout) {
    for (const auto& comm : communicators) {
      for (int rank : comm->own_ranks()) devices_.push_back(comm->devices()[rank]);
    }
    needed_ = devices_.size() > 1;

    for (size_t i = 0; i < groups_.size(); ++i) {
      groups_[i].comm = communicators[i];
      PrepareGpus(*communicators[i]);
      if (!needed_) continue;
      PrepareForGraphs(*communicators[i]);
      for (const auto& other : communicators) {
        if (other == communicators[i]) continue;
        for (int rank : other->own_ranks()) groups_[i].bystanders.push_back(other->devices()[rank]);
      }
    }
  }

  Communicator& comm(int group) const { return *groups_[group].comm; }

  // Each of a run's threads keeps the result from before XLA's first load until its last launch.
  std::unique_ptr<Launching> HoldOffLoading(int64_t run) const {
    return needed_ ? std::make_unique<Launching>(run, devices_, timeout_) : nullptr;
  }

  // For a prologue. Returns what Communicator::EnterRun does, once the ranks have met. They meet in
  // warm runs too, because XLA builds a program's graphs again after it has compiled any other.
  std::optional<uint32_t> EnterRun(int group, int rank, int64_t run) {
    const std::optional<uint32_t> number = comm(group).EnterRun(rank, run);
    if (number) MeetAlways(group, rank, run);
    return number;
  }

  // For the two ends of a branch that calls a library, which can be first taken in any run.
  void MeetAlways(int group, int rank, int64_t run) {
    const bool cold = IsCold(group, run);
    if (!Meet(group, rank, {run, site_, 0}) && !cold) groups_diverge_ = true;
  }

  // For the two ends of other library calls, whose neighbours may be replayed from a graph.
  void MeetIfCold(int group, int rank, int64_t run) {
    if (needed_ && IsCold(group, run)) Meet(group, rank, {run, site_, 0});
  }

  // Calls `launch`. In a cold run, all ranks are in here from the first launch to the last.
  template <class LaunchKernel>
  void Launch(int group, int rank, int64_t run, Stream stream, LaunchKernel launch) {
    const bool together = needed_ && !IsCaptured(group, stream) && IsCold(group, run);
    if (together) Meet(group, rank, {run, site_, 0});
    try {
      launch();
    } catch (const Error&) {
      comm(group).Fail(rank, Failure::Of(Cause::kNoLaunch, rank));  // peers would wait
      throw;
    }
    if (together) Meet(group, rank, {run, site_, 1});
  }

 private:
  struct Group {
    std::shared_ptr<Communicator> comm;
    Devices bystanders;  // the other groups' devices in this process
    WarmUp warm_up;
  };

  bool IsCold(int group, int64_t run) { return groups_[group].warm_up.IsColdIn(run); }

  bool IsCaptured(int group, Stream stream) {
    const bool capturing = IsCapturing(stream);
    if (capturing) groups_[group].warm_up.NoteCapture();
    return capturing;
  }

  bool Meet(int group, int rank, BarrierPoint point) {
    static const Devices kNone;
    const Devices& bystanders = groups_diverge_ ? kNone : groups_[group].bystanders;
    return HostBarrier(point, comm(group), rank, bystanders, timeout_);
  }

  std::vector<Group> groups_;
  Devices devices_;  // of all groups, in this process
  uint32_t site_;
  std::chrono::nanoseconds timeout_;
  bool needed_;
  std::atomic<bool> groups_diverge_ = false;  // the call is in a branch that only some groups take
};

}  // namespace jaxreduce::gpu
