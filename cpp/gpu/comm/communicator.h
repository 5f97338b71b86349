// A group of GPU ranks as one process sees it: the workspaces of its own ranks, and the addresses
// of the others'.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "gpu/comm/shape.h"
#include "gpu/comm/workspace.h"
#include "gpu/transport/transport.h"
#include "platform/memory.h"
#include "runtime/failure.h"
#include "runtime/settings.h"

namespace jaxreduce::gpu {

struct CommunicatorOptions {
  const Transport* transport = &PeerTransport();
  int64_t workspace_bytes = WorkspaceBytes();
  bool allows_direct = AllowsDirect();
  uint32_t first_epoch = 0;
};

inline constexpr int kInAnotherProcess = -1;  // in the place of a rank's GPU

// The GPU behind one of this process's devices.
int GpuOf(int device);

// For these GPUs of this process.
Colocation ColocationOf(const std::vector<int>& gpus);

class Communicator {
 public:
  // Returns with every workspace ready, so no signal can arrive before its signal pad is cleared.
  Communicator(Devices devices, std::vector<int> gpus, Colocation colocation,
               const CommunicatorOptions& options = {});

  const Devices& devices() const { return devices_; }
  const CommShape& shape() const { return shape_; }
  int ranks() const { return static_cast<int>(devices_.size()); }
  int gpu(int rank) const { return gpus_[rank]; }

  // The ranks in this process, whether there are others, and the size of our workspaces.
  const std::vector<int>& own_ranks() const { return own_ranks_; }
  bool shared() const { return own_ranks_.size() < devices_.size(); }
  int64_t bytes() const { return options_.workspace_bytes * own_ranks_.size(); }

  DeviceComm DeviceCommOf(int rank, uint32_t site, std::chrono::nanoseconds timeout) const;

  // On the first call for a rank in XLA's `run`, returns the number that all ranks give that run.
  std::optional<uint32_t> EnterRun(int rank, int64_t run);

  // Records what `rank` saw, unless the group has failed already. Waiting kernels then give up.
  void Fail(int rank, Failure failure);
  bool failed() const { return FirstFailure().cause != Cause::kNone; }
  void ThrowIfFailed() const;

  // The steps that open a shared communicator. All processes finish one step before the next.
  WorkspaceHandle Export(int own_rank) const;
  void Import(int rank, const WorkspaceHandle& handle);  // also writes a pattern there
  void VerifyImports() const;  // throws unless the other processes' patterns have arrived

  // Waits for running kernels, and unmaps what was imported. Nothing can be launched afterwards.
  void Close();

 private:
  struct Rank {
    Memory workspace;
    Memory loopback;        // see Transport::in_gpu_memory
    Memory channel_states;  // followed by the number of the rank's run
    std::atomic<int64_t> run = 0;
    std::atomic<uint32_t> runs = 0;
  };

  const Transport& transport() const { return *options_.transport; }
  const Layout& layout() const { return shape_.layout; }
  bool IsOwn(int rank) const { return gpu(rank) != kInAnotherProcess; }
  Failure* failures() const { return reinterpret_cast<Failure*>(failures_.get()); }
  Failure FirstFailure() const;
  std::byte* PatternSlot(std::byte* workspace, int from) const;
  void AddRank(Rank& rank);

  Devices devices_;
  std::vector<int> gpus_;
  CommunicatorOptions options_;
  CommShape shape_;
  std::vector<int> own_ranks_;
  std::atomic<bool> closed_ = false;
  Memory failures_;  // of this process; a rank in another one learns of a failure by its AbortFlag
  Rank ranks_[kMaxRanks];
  std::map<std::pair<int, int>, std::byte*> imports_;  // by the GPU that sees it, and its rank
};

}  // namespace jaxreduce::gpu
