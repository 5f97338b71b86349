// A team's end of its channel: its epoch, its signals, and what happens when a peer doesn't answer.
//
// A channel moves in rounds, numbered by the epoch, which lives in device memory so that a replayed
// graph continues the count. In each round every rank signals every peer and awaits every peer's
// signal. A peer can therefore be at most one round ahead, and two of everything, picked by the
// epoch's parity, is enough. Epochs are only compared for equality, so they may wrap.
#pragma once

#include "gpu/comm/workspace.h"
#include "platform/ptx.cuh"

namespace jaxreduce::gpu {

__device__ inline int ChannelIndex(int team = threadIdx.y) { return blockIdx.x * kMaxTeams + team; }

// Where `from` signals the round `epoch` in a workspace. A signal is the call's tag above the
// epoch.
__device__ inline SystemAtomic<uint64_t> SignalWord(std::byte* workspace, int from,
                                                    uint32_t epoch) {
  Inbox* inboxes = reinterpret_cast<Inbox*>(workspace);
  return SystemAtomic<uint64_t>(inboxes[ChannelIndex()].signals[epoch & 1][from]);
}

// Names the call. A rank whose program stopped early could otherwise pair its next run with the run
// that its peers still wait in.
__device__ inline uint32_t Tag(const Endpoint& e) { return *e.run * 0x9e3779b9u + e.site; }

__device__ inline bool GroupFailed(const Endpoint& e) {
  for (int rank = 0; rank < e.ranks; ++rank) {
    const Failure seen = SystemAtomic<Failure>(e.failures[rank]).load(cuda::memory_order_relaxed);
    if (seen.cause != Cause::kNone) return true;
  }
  return false;
}

// Only the first failure is recorded: the later ones follow from it.
inline __device__ __noinline__ void Fail(const Endpoint& e, Cause cause, int culprit) {
  if (GroupFailed(e)) return;
  const Failure failure{cause, static_cast<uint16_t>(culprit)};
  SystemAtomic<Failure>(e.failures[e.rank]).store(failure);
  for (int peer = 0; peer < e.ranks; ++peer) {
    SystemAtomic<Failure>(e.layout.NewsIn(e.workspaces[peer]).failure).store(failure);
  }
}

// The deadline of one wait. It costs a counter until the wait has become long.
class Patience {
 public:
  // Call after each failed poll; `awaited()` says for which peer. False means give up.
  template <class Awaited>
  __device__ bool Remains(const Endpoint& e, uint32_t epoch, Awaited awaited) {
    if (++polls_ % kPollsPerCheck != 0) [[likely]]
      return true;
    start_ = Check(e, epoch, awaited(), start_);
    return start_ != 0;
  }

 private:
  static constexpr uint32_t kPollsPerCheck = 4096;  // about a millisecond

  // Returns when the wait began, or 0 if it is over.
  static __device__ __noinline__ uint64_t Check(const Endpoint& e, uint32_t epoch, int peer,
                                                uint64_t start) {
    if (GroupFailed(e)) return 0;
    const Failure news = SystemAtomic<Failure>(e.layout.NewsIn(e.own_workspace).failure).load();
    for (int other = e.ranks - 1; other >= 0; --other) {
      if (other == e.rank) continue;
      const uint64_t signal =
          SignalWord(e.own_workspace, other, epoch).load(cuda::memory_order_relaxed);
      if (static_cast<uint32_t>(signal) != epoch) {
        peer = other;  // the one we wait for may only be waiting for this one
      } else if (signal >> 32 != Tag(e)) {
        Fail(e, Cause::kDifferentCall, other);
        return 0;
      }
    }
    if (news.cause != Cause::kNone) {
      Fail(e, news.cause, news.rank);
      return 0;
    }
    const uint64_t now = Nanoseconds();
    if (start == 0 || now < start) return now;
    if (now - start < e.timeout_ns) return start;
    Fail(e, Cause::kTimeout, peer);
    return 0;
  }

  uint32_t polls_ = 0;
  uint64_t start_ = 0;
};

// All threads of the team call every method together. A channel that fails is never given back,
// so later calls fail at once instead of reading what the failed one left behind.
class Channel {
 public:
  // Starts to claim the channel. Loads issued between this and Open overlap with the claim.
  __device__ Channel(const Endpoint& endpoint, int team) : e_(endpoint), team_(team) {
    if (IsLeader()) claim_ = atomicAdd(&e_.turns[ChannelIndex(team_)].word, 1);
    if (HasPeer()) tag_ = Tag(e_);
  }

  // Begins the first round. False if another kernel has the channel, or failed in it.
  __device__ bool Open() {
    __shared__ uint64_t claims[kMaxTeams];
    if (IsLeader()) claims[team_] = claim_;
    TeamSync(team_);
    claim_ = claims[team_];
    epoch_ = static_cast<uint32_t>(claim_ >> 32) + 1;
    if (static_cast<uint32_t>(claim_) == 0) [[likely]]
      return true;
    if (IsLeader()) Fail(e_, Cause::kOverlap, e_.rank);
    return false;
  }

  __device__ void Sync() const { TeamSync(team_); }

  __device__ void Signal(cuda::memory_order order) const {
    if (!HasPeer()) return;
    Jitter();
    SignalWord(e_.workspaces[Peer()], e_.rank, epoch_).store(uint64_t{tag_} << 32 | epoch_, order);
  }

  // Ends the round. True if every peer has signalled it from this call and every thread is `ok`.
  __device__ bool Await(cuda::memory_order order, bool ok = true) {
    if (ok && HasPeer()) {
      Jitter();
      const auto word = SignalWord(e_.own_workspace, Peer(), epoch_);
      uint64_t signal;
      for (Patience patience; ok && static_cast<uint32_t>(signal = word.load(order)) != epoch_;) {
        ok = patience.Remains(e_, epoch_, [] { return Peer(); });
      }
      if (ok && signal >> 32 != tag_) [[unlikely]] {
        Fail(e_, Cause::kDifferentCall, Peer());
        ok = false;
      }
    }
    ++epoch_;
    return TeamAll(team_, ok);
  }

  // Gives the channel back, with the epoch of the last round that ended.
  __device__ void Close() const {
    const uint32_t rounds = epoch_ - 1 - static_cast<uint32_t>(claim_ >> 32);
    if (IsLeader()) atomicAdd(&e_.turns[ChannelIndex(team_)].word, (uint64_t{rounds} << 32) - 1);
  }

  __device__ uint32_t epoch() const { return epoch_; }

 private:
  // The team's last threads do the signalling, one for each peer. In a small call they have no
  // data.
  __device__ static int Peer() { return blockDim.x - 1 - threadIdx.x; }
  __device__ static bool IsLeader() { return threadIdx.x == 0; }
  __device__ bool HasPeer() const { return Peer() < e_.ranks && Peer() != e_.rank; }

  const Endpoint& e_;
  const int team_;
  uint64_t claim_ = 0;
  uint32_t tag_ = 0;
  uint32_t epoch_;
};

}  // namespace jaxreduce::gpu
