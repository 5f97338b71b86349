#include "comm/group.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

namespace jaxreduce::gpu {
namespace {

constexpr int kMaxBlocks = 36;
constexpr std::chrono::milliseconds kWatchdogPeriod{50};

// A waiting block holds its SM, so the blocks of all ranks on a card must fit on it together.
// Returns the SMs that each rank has, if no card is divided among fewer than `least_sharers`.
int ShareOfSms(const std::vector<Member>& members, int least_sharers) {
  int share = INT32_MAX;
  for (auto [card, sharers] : members) {
    const int sms = CardAttribute(card, cudaDevAttrMultiProcessorCount);
    share = std::min(share, std::max(1, sms / std::max(sharers, least_sharers)));
  }
  return share;
}

// A rank with a card of its own leaves most of it to other kernels, NCCL's among them.
int MaxBlocks(const std::vector<Member>& members) {
  return std::min(kMaxBlocks, ShareOfSms(members, 3));
}

struct Registry {
  std::mutex mutex;
  std::map<Devices, Group> groups;
};

// Never destroyed: at exit, kernels may still be running and CUDA may be gone.
Registry& Groups() {
  static auto* const registry = new Registry;
  return *registry;
}

// A kernel can't raise, and the program may never make the next call that would. So say it at once.
void StartWatchdog() {
  static std::atomic<bool> done = false;
  static std::thread* const watchdog = new std::thread([] {
    for (std::set<const Group*> reported; !done; std::this_thread::sleep_for(kWatchdogPeriod)) {
      std::lock_guard lock(Groups().mutex);
      for (const auto& [devices, group] : Groups().groups) {
        try {
          if (!reported.contains(&group)) group.ThrowIfFailed();
        } catch (const Error& error) {
          std::fprintf(stderr, "%s\n", error.what());
          reported.insert(&group);
        }
      }
    }
  });
  // The records are CUDA's memory, which may be unmapped later in the exit.
  std::atexit([] {
    done = true;
    watchdog->join();
  });
}

template <class T>
void Upload(std::byte* target, const std::vector<T>& values) {
  Check(cudaMemcpyAsync(target, values.data(), values.size() * sizeof(T), cudaMemcpyDefault,
                        cudaStreamPerThread),
        "can't set up a workspace");
  Check(cudaStreamSynchronize(cudaStreamPerThread), "can't set up a workspace");
}

}  // namespace

Group::Group(Devices devices, std::vector<Member> members, const GroupOptions& options)
    : devices_(std::move(devices)),
      members_(std::move(members)),
      layout_(Layout::Fit(options.workspace_bytes, ranks(), MaxBlocks(members_))),
      sms_(ShareOfSms(members_, 1)),
      local_(options.placement == Placement::kDevice),
      failures_(OnCard(card(0), [] {
        return Allocate(kMaxRanks * sizeof(Failure), Placement::kPinnedHost, "failure records");
      })) {
  for (const Member& from : members_) {
    for (const Member& to : members_)
      local_ &= Connect(from.card, to.card) == Connection::kSameCard;
  }
  for (const Member& member : members_) OnCard(member.card, [&] { AddRank(options); });
}

void Group::AddRank(const GroupOptions& options) {
  Memory workspace = Allocate(options.workspace_bytes, options.placement,
                              "a workspace (lower JAXREDUCE_WORKSPACE_BYTES, or leave more room "
                              "with XLA_PYTHON_CLIENT_MEM_FRACTION)");
  const int channels = layout_.channels();
  const uint64_t epoch = options.first_epoch;
  Upload(workspace.get(), std::vector(channels * sizeof(Inbox) / sizeof(epoch), epoch));
  Fill(workspace.get() + layout_.eager_offset, 0xff, layout_.stream_offset - layout_.eager_offset);
  Memory turns = Allocate((channels + 1) * sizeof(Turn), Placement::kDevice, "epochs");
  Upload(turns.get(), std::vector(channels, Turn{epoch << 32}));
  workspaces_.push_back(std::move(workspace));
  if (options.placement != Placement::kDevice) {
    loopbacks_.push_back(Allocate(options.workspace_bytes, Placement::kDevice, "a workspace"));
  }
  turns_.push_back(std::move(turns));
}

Group& Group::Of(const Devices& devices) {
  std::lock_guard lock(Groups().mutex);
  std::vector<Member> members;
  for (int device : devices) members.push_back({CardOf(device), DevicesOn(CardOf(device))});
  const auto [it, added] = Groups().groups.try_emplace(devices, devices, std::move(members));
  if (added && Groups().groups.size() == 1) StartWatchdog();
  return it->second;
}

void Group::CheckAll() {
  std::lock_guard lock(Groups().mutex);
  for (const auto& [devices, group] : Groups().groups) group.ThrowIfFailed();
}

Endpoint Group::EndpointOf(int rank, uint32_t site, std::chrono::nanoseconds timeout) const {
  auto* turns = reinterpret_cast<Turn*>(turns_[rank].get());
  Endpoint endpoint{.turns = turns,
                    .run = reinterpret_cast<uint32_t*>(turns + layout_.channels()),
                    .rank = rank,
                    .ranks = ranks(),
                    .own_workspace = workspaces_[rank].get(),
                    .workspaces = {},
                    .layout = layout_,
                    .site = site,
                    .failures = failures(),
                    .timeout_ns = static_cast<uint64_t>(timeout.count())};
  for (int peer = 0; peer < ranks(); ++peer) endpoint.workspaces[peer] = workspaces_[peer].get();
  if (!loopbacks_.empty()) endpoint.workspaces[rank] = loopbacks_[rank].get();
  return endpoint;
}

Failure Group::FirstFailure() const {
  for (int rank = 0; rank < ranks(); ++rank) {
    const Failure failure = std::atomic_ref(failures()[rank]).load();
    if (failure.cause != Cause::kNone) return failure;
  }
  return {};
}

void Group::Fail(int rank, Failure failure) {
  if (FirstFailure().cause == Cause::kNone) std::atomic_ref(failures()[rank]).store(failure);
}

void Group::ThrowIfFailed() const {
  const Failure failure = FirstFailure();
  if (failure.cause != Cause::kNone) throw Describe(failure, devices_);
}

}  // namespace jaxreduce::gpu
