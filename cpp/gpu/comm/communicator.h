// A group of GPU ranks as one process sees it: its own ranks' workspaces, and the way to the
// others'.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "gpu/comm/workspace.h"
#include "gpu/transport/topology.h"
#include "platform/memory.h"
#include "runtime/failure.h"
#include "runtime/settings.h"

namespace jaxreduce::gpu {

struct CommunicatorOptions {
  int64_t workspace_bytes = WorkspaceBytes();
  // Pinned host memory makes peers' traffic cross PCIe even on one GPU: a slow link to measure on.
  Placement placement = Placement::kDevice;
  uint32_t first_epoch = 0;
};

struct Member {
  static constexpr int kElsewhere = -1;

  int gpu;            // or kElsewhere, for a rank of another process
  int ranks_per_gpu;  // how many ranks, of any group, may be waiting on that GPU at once
  int sms = GpuAttribute(gpu, cudaDevAttrMultiProcessorCount);
};

class Communicator {
 public:
  // Returns with every workspace ready, so no signal can arrive before its signal pad is cleared.
  Communicator(Devices devices, std::vector<Member> members,
               const CommunicatorOptions& options = {});

  const Devices& devices() const { return devices_; }
  int ranks() const { return static_cast<int>(devices_.size()); }
  const std::vector<int>& own_ranks() const { return own_ranks_; }
  bool shared() const { return own_ranks_.size() < devices_.size(); }
  int gpu(int rank) const { return members_[rank].gpu; }
  const Layout& layout() const { return layout_; }
  int64_t bytes() const { return workspace_bytes_ * own_ranks_.size(); }

  // How many SMs of its GPU a rank may occupy.
  int sms() const { return sms_; }

  // Whether a peer's memory is as near as a rank's own.
  bool local() const { return local_; }

  DeviceComm DeviceCommOf(int rank, uint32_t site, std::chrono::nanoseconds timeout) const;

  // The first time that `rank` brings XLA's `run`: the number by which all ranks know that run.
  std::optional<uint32_t> EnterRun(int rank, int64_t run);

  // Records what `rank` saw, unless the group has failed already. Waiting kernels then give up.
  void Fail(int rank, Failure failure);
  bool failed() const { return FirstFailure().cause != Cause::kNone; }
  void ThrowIfFailed() const;

  // The steps that open a shared group. Every process finishes one before any begins the next.
  cudaIpcMemHandle_t Export(int own_rank) const;
  void Import(int rank, const cudaIpcMemHandle_t& handle);  // also writes a pattern there
  void VerifyImports() const;  // throws unless the other processes' patterns have arrived

  // Waits for running kernels, and unmaps what was imported. Nothing can be launched afterwards.
  void Close();

 private:
  struct Rank {
    Memory workspace;
    Memory loopback;        // for what it sends itself, if its workspace is far away
    Memory channel_states;  // followed by its run
    std::atomic<int64_t> run = 0;
    std::atomic<uint32_t> runs = 0;
  };

  Failure* failures() const { return reinterpret_cast<Failure*>(failures_.get()); }
  Failure FirstFailure() const;
  std::byte* PatternSlot(std::byte* workspace, int from) const;
  void AddRank(Rank& rank, const CommunicatorOptions& options);

  Devices devices_;
  std::vector<Member> members_;
  std::vector<int> own_ranks_;
  int64_t workspace_bytes_;
  Layout layout_;
  int sms_;
  bool local_;
  std::atomic<bool> closed_ = false;
  Memory failures_;  // this process's own; a rank elsewhere learns of a failure by its News
  Rank ranks_[kMaxRanks];
  std::map<std::pair<int, int>, std::byte*> imports_;  // by the GPU that sees it, and its rank
};

}  // namespace jaxreduce::gpu
