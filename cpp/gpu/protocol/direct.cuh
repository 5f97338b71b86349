// The direct protocol, for large messages within one process. Ranks read and write each other's
// operands and results, so nothing is staged in a workspace.
//
// In the first round, each rank announces where its buffers are. From then on they are lent to its
// peers, until each of those has said that it has left. If any rank cannot lend its buffers, all
// ranks learn that in the same round, and go on with the Simple protocol.
//
// An announcement is its own flag, and its slots are reused as in low_latency.cuh.
//
// Why a late rank never touches the buffers of a peer that has given up: a rank reads its abort
// flag only after its claim on the channel has returned. A peer that gives up sets that flag, waits
// until the store has arrived, and only then reads the claim. Both words are in the late rank's
// memory, so at least one of the two sees the other. Either the late rank sees the flag and touches
// nothing, or the peer sees the claim and waits until that rank has left.
#pragma once

#include "gpu/protocol/channel.cuh"

namespace jaxreduce::gpu {

// All threads of the thread group call every method together.
template <int kRanks, int kMaxArrays>
class DirectProtocol {
 public:
  __device__ explicit DirectProtocol(const DeviceComm& comm)
      : comm_(comm), channel_(comm, threadIdx.y) {}

  __device__ bool Open() { return channel_.Open(); }
  __device__ void Close() const { channel_.Close(); }

  // The first round. ours(i, p) is the PeerBuffers of array i to rank p. False if the group has
  // failed.
  template <class Ours>
  __device__ bool Announce(int arrays, bool can_lend, Ours ours) {
    Jitter();
    ForEachSlot(arrays, [&](int array, int p) {
      Table()[array][p] =
          can_lend ? ours(array, p) : BitCast<PeerBuffers>(Vector{kRefusal, 0, kRefusal, 0});
      if (p == comm_.rank) return;
      StoreRelaxed(Slot(comm_.workspaces[p], array, comm_.rank),
                   BitCast<Vector>(Table()[array][p]));
    });
    channel_.Signal(kAfterFinishedAccesses);
    // A thread that looked at the flag now would not begin to poll until it had arrived.
    Failure* flag = &comm_.layout.AbortFlagIn(comm_.own_workspace).failure;
    const uint32_t aborted =
        threadIdx.x == 0 ? SystemAtomic<uint32_t>(*reinterpret_cast<uint32_t*>(flag)).load(kRelaxed)
                         : 0;
    bool ok = true;
    ForEachSlot(arrays, [&](int array, int p) {
      if (ok && p != comm_.rank) ok = Receive(array, p);
    });
    if (aborted) [[unlikely]] {
      Fail(comm_, BitCast<Failure>(aborted));
      ok = false;
    }
    return channel_.Await(kAcquire, ok);
  }

  __device__ bool AllLend() const {
    bool all = true;
    JR_UNROLL for (int p = 0; p < kRanks; ++p) {
      if (p < comm_.ranks) all &= BitCast<Vector>(Table()[0][p]).x != kRefusal;
    }
    return all;
  }

  // The buffers of an array, by rank.
  __device__ static const PeerBuffers* Of(int array) { return Table()[array]; }

  // A further round, which releases and acquires the buffers. False if the group has failed.
  __device__ bool Exchange() {
    channel_.Sync();
    channel_.Signal(kRelease);
    return channel_.Await(kAcquire);
  }

  // Returns when no peer uses our buffers any more, and whether every rank has done its part.
  // `order` has to cover this rank's accesses to its peers.
  __device__ bool Leave(bool ok, MemoryOrder order) const {
    channel_.Sync();
    ok ? SayLeft(true, order) : SayLeft(false, kRelease);
    if (ok && channel_.HasPeer()) ok = AwaitLeaving(channel_.Peer());
    ok = AllInThreadGroup(threadIdx.y, ok);
    if (ok) [[likely]]
      return true;
    if (channel_.HasPeer()) Withdraw(comm_, channel_.Peer(), channel_.first_epoch());
    channel_.Sync();
    return false;
  }

 private:
  static constexpr uint32_t kRefusal = 1;  // as an address; a lent buffer is aligned

  __device__ static auto Table() {
    __shared__ PeerBuffers tables[kMaxThreadGroups][kMaxArrays][kRanks];
    return tables[threadIdx.y];
  }

  template <class Visit>
  __device__ void ForEachSlot(uint32_t arrays, Visit visit) const {
    _Pragma("unroll 1") for (uint32_t i = threadIdx.x; i < arrays * kRanks; i += blockDim.x) {
      if (static_cast<int>(i % kRanks) < comm_.ranks) {
        visit(kMaxArrays == 1 ? 0 : i / kRanks, i % kRanks);
      }
      if (kMaxArrays == 1) break;
    }
  }

  __device__ Vector* Slot(std::byte* workspace, int array, int from) const {
    const int buffer = ChannelIndex() * 2 + (channel_.first_epoch() & 1);
    return reinterpret_cast<Vector*>(workspace + comm_.layout.announcements_offset) +
           (buffer * comm_.layout.announced_arrays + array) * kMaxRanks + from;
  }

  __device__ bool Receive(int array, int from) const {
    Vector* slot = Slot(comm_.own_workspace, array, from);
    Jitter();
    for (SpinTimeout timeout;;) {
      const PeerBuffers buffers = Table()[array][from] = BitCast<PeerBuffers>(LoadRelaxed(slot));
      if (buffers.input && buffers.output) break;
      if (!timeout.KeepWaiting(comm_, channel_.first_epoch(), [&] { return from; })) return false;
    }
    StoreRelaxed(slot, {});
    return true;
  }

  __device__ static SystemAtomic<uint64_t> LeftWord(std::byte* workspace, int from) {
    return SystemAtomic<uint64_t>(PadOf(workspace).left[from]);
  }

  // A rank that leaves after a failure inverts the tag.
  __device__ static uint64_t DoneFlag(uint32_t tag, uint32_t epoch, bool ok) {
    return uint64_t{ok ? tag : ~tag} << 32 | epoch;
  }

  __device__ void SayLeft(bool ok, MemoryOrder order) const {
    if (!channel_.HasPeer()) return;
    Jitter();
    LeftWord(comm_.workspaces[channel_.Peer()], comm_.rank)
        .store(DoneFlag(channel_.tag(), channel_.first_epoch(), ok), order);
  }

  __device__ bool AwaitLeaving(int peer) const {
    for (SpinTimeout timeout;;) {
      const uint64_t left = LeftWord(comm_.own_workspace, peer).load(kAcquire);
      if (left == DoneFlag(channel_.tag(), channel_.first_epoch(), true)) return true;
      if (left == DoneFlag(channel_.tag(), channel_.first_epoch(), false)) return false;
      if (!timeout.KeepWaiting(comm_, channel_.epoch() - 1, [&] { return peer; })) return false;
    }
  }

  // Takes our buffers back from `peer`, after a failure in the call that began at `epoch`.
  static __device__ __noinline__ void Withdraw(const DeviceComm& comm, int peer, uint32_t epoch) {
    AbortFlagOf(comm, comm.workspaces[peer]).store(FirstFailure(comm), kRelaxed);
    FenceSystem();
    // A peer that has entered waits for nothing more. Only a GPU that has stopped takes this long.
    constexpr uint64_t kLongestStay = 10'000'000'000;
    const SystemAtomic<unsigned long long> state(
        comm.all_channel_states[peer][ChannelIndex()].word);
    const uint32_t tag = Tag(comm);
    for (const uint64_t deadline = Nanoseconds() + kLongestStay; Nanoseconds() < deadline;) {
      const uint64_t claim = state.load(kAcquire);
      const uint64_t signal = SignalWord(comm.own_workspace, peer, epoch).load(kRelaxed);
      const uint64_t left = LeftWord(comm.own_workspace, peer).load(kAcquire);
      const bool has_entered = claim >> 32 == epoch - 1 && static_cast<uint32_t>(claim) != 0;
      const bool in_other_call = static_cast<uint32_t>(signal) == epoch && signal >> 32 != tag;
      const bool has_left =
          left == DoneFlag(tag, epoch, true) || left == DoneFlag(tag, epoch, false);
      if (!has_entered || in_other_call || has_left) return;
      Sleep(100'000);  // the claim is in the peer's memory
    }
    Trap();  // XLA would reuse the buffers
  }

  const DeviceComm& comm_;
  Channel channel_;
};

// False if the call is left to the Simple protocol, which then happens on every rank. Otherwise it
// has called work(protocol), which says whether it succeeded, and after any failure poison().
template <bool kWritesToPeers, int kRanks, int kMaxArrays, class Ours, class Work, class Poison>
__device__ bool TryDirectly(const DeviceComm& comm, bool can_lend, int arrays, Ours ours, Work work,
                            Poison poison) {
  DirectProtocol<kRanks, kMaxArrays> protocol(comm);
  bool ok = protocol.Open();
  if (ok) {
    ok = protocol.Announce(arrays, can_lend, ours);
    if (ok && !protocol.AllLend()) [[unlikely]] {
      protocol.Close();
      return false;
    }
    ok = protocol.Leave(ok && work(protocol), kWritesToPeers ? kRelease : kAfterFinishedAccesses);
  }
  ok ? protocol.Close() : poison();
  return true;
}

}  // namespace jaxreduce::gpu
