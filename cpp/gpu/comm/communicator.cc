#include "gpu/comm/communicator.h"

#include <algorithm>
#include <atomic>
#include <utility>

namespace jaxreduce::gpu {
namespace {

constexpr int kMaxBlocks = 36;

// A waiting block holds its SM, so the blocks of all ranks on a GPU must fit on it together.
// Returns the SMs that each rank has, if no GPU is divided among fewer than `least_ranks_per_gpu`.
int ShareOfSms(const std::vector<Member>& members, int least_ranks_per_gpu) {
  int share = INT32_MAX;
  for (auto [gpu, ranks_per_gpu, sms] : members) {
    share = std::min(share, std::max(1, sms / std::max(ranks_per_gpu, least_ranks_per_gpu)));
  }
  return share;
}

// A rank with a GPU of its own leaves most of it to other kernels, NCCL's among them.
int MaxBlocks(const std::vector<Member>& members) {
  return std::min(kMaxBlocks, ShareOfSms(members, 3));
}

template <class T>
void Upload(std::byte* target, const std::vector<T>& values) {
  Check(cudaMemcpyAsync(target, values.data(), values.size() * sizeof(T), cudaMemcpyDefault,
                        cudaStreamPerThread),
        "can't set up a workspace");
  Check(cudaStreamSynchronize(cudaStreamPerThread), "can't set up a workspace");
}

}  // namespace

Communicator::Communicator(Devices devices, std::vector<Member> members,
                           const CommunicatorOptions& options)
    : devices_(std::move(devices)),
      members_(std::move(members)),
      workspace_bytes_(options.workspace_bytes),
      layout_(Layout::Fit(workspace_bytes_, ranks(), MaxBlocks(members_))),
      sms_(ShareOfSms(members_, 1)) {
  for (int rank = 0; rank < ranks(); ++rank) {
    if (gpu(rank) != Member::kElsewhere) own_ranks_.push_back(rank);
  }
  local_ = options.placement == Placement::kDevice && !shared();
  for (int from : own_ranks_) {
    for (int to : own_ranks_) local_ &= Connect(gpu(from), gpu(to)) == Interconnect::kSameGpu;
  }
  failures_ = OnGpu(gpu(own_ranks_.at(0)), [] {
    return Allocate(kMaxRanks * sizeof(Failure), Placement::kPinnedHost, "failure records");
  });
  for (int rank : own_ranks_) OnGpu(gpu(rank), [&] { AddRank(ranks_[rank], options); });
}

void Communicator::AddRank(Rank& rank, const CommunicatorOptions& options) {
  rank.workspace = Allocate(workspace_bytes_, options.placement,
                            "a workspace (lower JAXREDUCE_WORKSPACE_BYTES, or leave more room "
                            "with XLA_PYTHON_CLIENT_MEM_FRACTION)");
  std::byte* workspace = rank.workspace.get();
  const int channels = layout_.channels();
  const uint64_t epoch = options.first_epoch;
  Upload(workspace, std::vector(channels * sizeof(SignalPad) / sizeof(epoch), epoch));
  Fill(workspace + layout_.low_latency_offset, 0xff,
       layout_.simple_offset - layout_.low_latency_offset);
  rank.channel_states =
      Allocate((channels + 1) * sizeof(ChannelState), Placement::kDevice, "epochs");
  Upload(rank.channel_states.get(), std::vector(channels, ChannelState{epoch << 32}));
  if (options.placement != Placement::kDevice) {
    rank.loopback = Allocate(workspace_bytes_, Placement::kDevice, "a workspace");
  }
}

DeviceComm Communicator::DeviceCommOf(int rank, uint32_t site,
                                      std::chrono::nanoseconds timeout) const {
  if (closed_) throw Error("a program runs after its group was closed");
  const Rank& own = ranks_[rank];
  auto* channel_states = reinterpret_cast<ChannelState*>(own.channel_states.get());
  DeviceComm device_comm{.channel_states = channel_states,
                         .run = reinterpret_cast<uint32_t*>(channel_states + layout_.channels()),
                         .rank = rank,
                         .ranks = ranks(),
                         .own_workspace = own.workspace.get(),
                         .workspaces = {},
                         .layout = layout_,
                         .site = site,
                         .failures = failures(),
                         .timeout_ns = static_cast<uint64_t>(timeout.count())};
  for (int peer = 0; peer < ranks(); ++peer) {
    device_comm.workspaces[peer] = gpu(peer) == Member::kElsewhere ? imports_.at({gpu(rank), peer})
                                                                   : ranks_[peer].workspace.get();
  }
  if (own.loopback) device_comm.workspaces[rank] = own.loopback.get();
  return device_comm;
}

// XLA's number for a run differs from process to process, so there we count.
std::optional<uint32_t> Communicator::EnterRun(int rank, int64_t run) {
  if (ranks_[rank].run.exchange(run) == run) return {};
  return shared() ? ++ranks_[rank].runs : static_cast<uint32_t>(run);
}

// The stream buffers hold nothing yet.
std::byte* Communicator::PatternSlot(std::byte* workspace, int from) const {
  return workspace + layout_.simple_offset + from * kPatternBytes;
}

cudaIpcMemHandle_t Communicator::Export(int own_rank) const {
  return OnGpu(gpu(own_rank), [&] {
    cudaIpcMemHandle_t handle;
    Check(cudaIpcGetMemHandle(&handle, ranks_[own_rank].workspace.get()),
          "can't share a workspace by CUDA IPC");
    return handle;
  });
}

void Communicator::Import(int rank, const cudaIpcMemHandle_t& handle) {
  for (int own : own_ranks_) {
    const std::pair key(gpu(own), rank);
    if (!imports_.contains(key)) {
      imports_.emplace(key, OnGpu(gpu(own), [&] {
                         void* memory = nullptr;
                         Check(
                             cudaIpcOpenMemHandle(&memory, handle, cudaIpcMemLazyEnablePeerAccess),
                             "can't open the workspace of device ", devices_[rank], " by CUDA IPC");
                         return static_cast<std::byte*>(memory);
                       }));
    }
    WritePattern(gpu(own), PatternSlot(imports_[key], own));
  }
}

void Communicator::VerifyImports() const {
  for (int own : own_ranks_) {
    for (int from = 0; from < ranks(); ++from) {
      if (gpu(from) != Member::kElsewhere) continue;
      if (!HoldsPattern(gpu(own), PatternSlot(ranks_[own].workspace.get(), from))) {
        throw Error("writes from device ", devices_[from], " don't reach device ", devices_[own]);
      }
    }
  }
}

void Communicator::Close() {
  if (closed_.exchange(true)) return;
  for (int own : own_ranks_) {
    OnGpu(gpu(own), [&] { Check(cudaDeviceSynchronize(), "can't wait for GPU ", gpu(own)); });
  }
  for (const auto& [key, memory] : imports_) {
    OnGpu(key.first,
          [at = memory] { Check(cudaIpcCloseMemHandle(at), "can't unmap a workspace"); });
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
