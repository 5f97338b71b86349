// The Simple protocol, for large messages. A round is plain stores into the peers' buffers, then a
// barrier that releases and acquires them. Any amount of data streams through the same two buffers.
//
// Why a buffer is never overwritten early: a thread group reads what arrived in round n before it
// signals round n + 1. A peer writes to that buffer again in round n + 2, which it begins only
// after it has seen that signal from every rank. So it holds too where all ranks read one copy. The
// rounds of consecutive calls continue one count, so it holds between them.
#pragma once

#include "gpu/protocol/channel.cuh"

namespace jaxreduce::gpu {

class SimpleProtocol {
 public:
  // A buffer has one slot of `slot_bytes` for each sender.
  __device__ SimpleProtocol(const DeviceComm& comm, uint32_t slot_bytes)
      : comm_(comm),
        channel_(comm, threadIdx.y),
        slot_bytes_((slot_bytes + kLineBytes - 1) / kLineBytes * kLineBytes) {}

  __device__ bool Open() { return channel_.Open(); }
  __device__ void Close() const { channel_.Close(); }

  // Our slot in the workspace of `peer`, to fill in this round.
  __device__ std::byte* To(int peer) const {
    Jitter();
    return comm_.workspaces[peer] + SlotOffset(comm_.rank, channel_.epoch());
  }

  // What `peer` sent in the round that the last Exchange ended.
  __device__ const std::byte* From(int peer) const {
    Jitter();
    return comm_.own_workspace + SlotOffset(peer, channel_.epoch() - 1);
  }

  // Data that is the same for all peers goes only to those that need a copy, and Shared finds it.
  __device__ bool NeedsCopy(int peer) const { return comm_.peer_mask >> peer & 1; }
  __device__ const std::byte* Shared(int peer) const {
    Jitter();
    return comm_.shared_by[peer] + SlotOffset(peer, channel_.epoch() - 1);
  }

  // The same as From for any rank, this one included.
  __device__ const std::byte* FromAny(int rank) const {
    return rank == comm_.rank ? comm_.workspaces[rank] + SlotOffset(rank, channel_.epoch() - 1)
                              : From(rank);
  }

  // Ends the round. False if the group has failed; then nothing more may be sent.
  __device__ bool Exchange() {
    channel_.Sync();
    channel_.Signal(kRelease);
    return channel_.Await(kAcquire);
  }

  // Waits for every peer without ending the round. It takes two barriers, to stay in its buffer.
  __device__ bool Pause() { return Exchange() && Exchange(); }

 private:
  __device__ uint32_t SlotOffset(int from, uint32_t epoch) const {
    const uint32_t buffer = ChannelIndex() * 2 + (epoch & 1);
    return comm_.layout.simple_offset + buffer * comm_.layout.simple_buffer_bytes +
           from * slot_bytes_;
  }

  const DeviceComm& comm_;
  Channel channel_;
  const uint32_t slot_bytes_;
};

}  // namespace jaxreduce::gpu
