#include "gpu/comm/communicator.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "gpu/transport/probe.h"
#include "platform/runtime.h"

namespace jaxreduce::gpu {
namespace {

// These keep enough loads in flight for the NVLink of each generation.
int MostBlocks(int gpu) {
  const int sms = SmCount(gpu), chosen = CollectiveSms();
  if (chosen) return std::min(chosen, std::max(1, sms / 2));
  return ArchitectureOf(gpu) >= 100 ? std::min(64, sms / 2) : std::clamp(sms / 3, 1, 36);
}

template <class T>
void Upload(std::byte* target, const std::vector<T>& values) {
  Copy(target, values.data(), values.size() * sizeof(T));
}

}  // namespace

int GpuOf(int device) {
  const auto ordinal = OrdinalOf(device);
  if (!ordinal) throw Error("device ", device, " is not in this process");
  return GpuOfOrdinal(*ordinal);
}

Colocation ColocationOf(const std::vector<int>& gpus) {
  Colocation tightest{1, INT32_MAX, INT32_MAX};
  for (int gpu : gpus) {
    tightest = {std::max(tightest.ranks_per_gpu, DevicesOn(gpu)),
                std::min(tightest.sms, SmCount(gpu)),
                std::min(tightest.most_blocks, MostBlocks(gpu))};
  }
  return tightest;
}

Communicator::Communicator(Devices devices, std::vector<int> gpus, Colocation colocation,
                           const CommunicatorOptions& options)
    : devices_(std::move(devices)),
      gpus_(std::move(gpus)),
      options_(options),
      shape_(CommShape::Of(ranks(), colocation, options.workspace_bytes)) {
  for (int rank = 0; rank < ranks(); ++rank) {
    if (IsOwn(rank)) own_ranks_.push_back(rank);
  }
  if (options.allows_direct && transport().in_gpu_memory() && !shared()) {
    for (int gpu : gpus_) shape_.direct_gpus.set(gpu);
  }
  for (int from : own_ranks_) {
    for (int to : own_ranks_) transport().Connect(gpu(from), gpu(to));
  }
  OnGpu(gpu(own_ranks_.at(0)), [&] {
    failures_ = Allocate(kMaxRanks * sizeof(Failure), Placement::kPinnedHost, "failure records");
  });
  for (int rank : own_ranks_) OnGpu(gpu(rank), [&] { AddRank(ranks_[rank]); });
}

void Communicator::AddRank(Rank& rank) {
  rank.workspace = transport().AllocateWorkspace(options_.workspace_bytes);
  std::byte* workspace = rank.workspace.get();
  const int channels = layout().channels();
  const uint64_t epoch = options_.first_epoch;
  Upload(workspace, std::vector(channels * sizeof(SignalPad) / sizeof(epoch), epoch));
  Fill(workspace + layout().low_latency_offset, 0xff,
       layout().simple_offset - layout().low_latency_offset);
  rank.channel_states =
      Allocate((channels + 1) * sizeof(ChannelState), Placement::kDevice, "epochs");
  Upload(rank.channel_states.get(), std::vector(channels, ChannelState{epoch << 32}));
  if (!transport().in_gpu_memory()) {
    rank.loopback = Allocate(options_.workspace_bytes, Placement::kDevice, "a workspace");
  }
}

DeviceComm Communicator::DeviceCommOf(int rank, uint32_t site,
                                      std::chrono::nanoseconds timeout) const {
  if (closed_) throw Error("a program runs after its communicator was closed");
  const Rank& own = ranks_[rank];
  auto* channel_states = reinterpret_cast<ChannelState*>(own.channel_states.get());
  DeviceComm device_comm{.channel_states = channel_states,
                         .run = reinterpret_cast<uint32_t*>(channel_states + layout().channels()),
                         .rank = rank,
                         .ranks = ranks(),
                         .own_workspace = own.workspace.get(),
                         .workspaces = {},
                         .layout = layout(),
                         .site = site,
                         .failures = failures(),
                         .timeout_ns = static_cast<uint64_t>(timeout.count()),
                         .all_channel_states = {},
                         .peer_mask = ((1u << ranks()) - 1) & ~(1u << rank),
                         .shared_by = {}};
  // Kernels compute addresses, and don't use them, for the ranks that the group lacks.
  std::ranges::fill(device_comm.workspaces, device_comm.own_workspace);
  for (int peer = 0; peer < ranks(); ++peer) {
    device_comm.workspaces[peer] =
        IsOwn(peer) ? ranks_[peer].workspace.get() : imports_.at({gpu(rank), peer});
    device_comm.all_channel_states[peer] =
        reinterpret_cast<ChannelState*>(ranks_[peer].channel_states.get());
  }
  std::ranges::fill(device_comm.shared_by, device_comm.own_workspace);
  if (!transport().in_gpu_memory()) {
    device_comm.peer_mask = 1u << (rank + 1) % ranks();
    for (int peer = 0; peer < ranks(); ++peer) {
      device_comm.shared_by[peer] = device_comm.workspaces[(peer + 1) % ranks()];
    }
    device_comm.workspaces[rank] = own.loopback.get();
  }
  return device_comm;
}

// XLA's number for a run differs between processes, so a shared communicator counts the runs.
std::optional<uint32_t> Communicator::EnterRun(int rank, int64_t run) {
  if (ranks_[rank].run.exchange(run) == run) return {};
  return shared() ? ++ranks_[rank].runs : static_cast<uint32_t>(run);
}

// The Simple protocol's buffers are still unused at this point.
std::byte* Communicator::PatternSlot(std::byte* workspace, int from) const {
  return workspace + layout().simple_offset + from * kPatternBytes;
}

WorkspaceHandle Communicator::Export(int own_rank) const {
  WorkspaceHandle handle;
  OnGpu(gpu(own_rank), [&] { handle = transport().Export(ranks_[own_rank].workspace.get()); });
  return handle;
}

void Communicator::Import(int rank, const WorkspaceHandle& handle) {
  for (int own : own_ranks_) {
    const std::pair key(gpu(own), rank);
    if (!imports_.contains(key)) {
      OnGpu(gpu(own), [&] { imports_.emplace(key, transport().Import(handle)); });
    }
    WritePattern(gpu(own), PatternSlot(imports_[key], own));
  }
}

void Communicator::VerifyImports() const {
  for (int own : own_ranks_) {
    for (int from = 0; from < ranks(); ++from) {
      if (IsOwn(from)) continue;
      if (!HoldsPattern(gpu(own), PatternSlot(ranks_[own].workspace.get(), from))) {
        throw Error("writes from device ", devices_[from], " don't reach device ", devices_[own]);
      }
    }
  }
}

void Communicator::Close() {
  if (closed_.exchange(true) || ProbeHangs()) return;
  for (int own : own_ranks_) OnGpu(gpu(own), SynchronizeGpu);
  for (const auto& import : imports_) {
    OnGpu(import.first.first, [&] { transport().Unmap(import.second); });
  }
}

Failure Communicator::FirstFailure() const {
  for (int rank = 0; rank < ranks(); ++rank) {
    const Failure failure = std::atomic_ref(failures()[rank]).load();
    if (failure.cause != Cause::kNone) return failure;
  }
  return {};
}

void Communicator::Fail(int rank, Failure failure) {
  if (!failed()) std::atomic_ref(failures()[rank]).store(failure);
}

void Communicator::ThrowIfFailed() const {
  const Failure failure = FirstFailure();
  if (failure.cause != Cause::kNone) throw Describe(failure, devices_);
}

}  // namespace jaxreduce::gpu
