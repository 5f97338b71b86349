// A group of GPU ranks in one process, with their workspaces.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <vector>

#include "comm/cards.h"
#include "comm/failure.h"
#include "comm/memory.h"
#include "comm/settings.h"
#include "comm/workspace.h"

namespace jaxreduce::gpu {

struct GroupOptions {
  int64_t workspace_bytes = WorkspaceBytes();
  // Pinned host memory makes peers' traffic cross PCIe even on one card: a slow link to measure on.
  Placement placement = Placement::kDevice;
  uint32_t first_epoch = 0;
};

struct Member {
  int card;
  int sharers;  // how many ranks, of any group, may be waiting on that card at once
};

class Group {
 public:
  // Returns with every workspace ready, so no signal can arrive before its inbox is cleared.
  Group(Devices devices, std::vector<Member> members, const GroupOptions& options = {});

  // The process's one group of these devices in this order, made on first use.
  static Group& Of(const Devices& devices);

  // Throws if any group that came from Of has failed.
  static void CheckAll();

  const Devices& devices() const { return devices_; }
  int ranks() const { return static_cast<int>(devices_.size()); }
  int card(int rank) const { return members_[rank].card; }
  const Layout& layout() const { return layout_; }

  // How many SMs of its card a rank may occupy.
  int sms() const { return sms_; }

  // Whether a peer's memory is as near as a rank's own.
  bool local() const { return local_; }

  Endpoint EndpointOf(int rank, uint32_t site, std::chrono::nanoseconds timeout) const;

  // True the first time that `rank` brings this run.
  bool EnterRun(int rank, int64_t run) { return runs_[rank].exchange(run) != run; }

  // Records what `rank` saw, unless the group has failed already. Waiting kernels then give up.
  void Fail(int rank, Failure failure);
  void ThrowIfFailed() const;

 private:
  Failure* failures() const { return reinterpret_cast<Failure*>(failures_.get()); }
  Failure FirstFailure() const;
  void AddRank(const GroupOptions& options);

  Devices devices_;
  std::vector<Member> members_;
  Layout layout_;
  int sms_;
  bool local_;
  Memory failures_;
  std::vector<Memory> workspaces_;
  std::vector<Memory> loopbacks_;  // for what a rank sends itself, if its workspace is far away
  std::vector<Memory> turns_;      // each followed by the rank's run
  std::atomic<int64_t> runs_[kMaxRanks] = {};
};

}  // namespace jaxreduce::gpu
