// The low-latency protocol, for small messages. The data is its own flag, so it needs no fence.
//
// An empty slot has all bits set, which is NaN in a float of up to 32 bits. In each atomic half of
// a vector the sender replaces a first word of that pattern by another NaN, and the receiver polls
// until both those words differ from it.
//
// That other NaN differs only in its lowest bit. In a float64 or an integer both are numbers, so an
// exact exchange keeps every bit. With a vector that has either pattern it sends a second one,
// which holds those bits. Both take the same trip.
//
// Why a slot is never overwritten early: a call is one round. The receiver empties its slot before
// its kernel ends, and signals the next round from a later kernel. A peer returns to this buffer
// two rounds on, and only after it has seen that signal.
#pragma once

#include "gpu/protocol/channel.cuh"

namespace jaxreduce::gpu {

// A block is one thread group. A thread has at most one vector for each rank.
template <int kRanks>
class LowLatencyProtocol {
 public:
  static constexpr int kThreads = LowLatencyThreads(kRanks);

  __device__ explicit LowLatencyProtocol(const DeviceComm& comm) : comm_(comm), channel_(comm, 0) {}

  __device__ bool Open() {
    ok_ = channel_.Open();
    if (ok_) channel_.Signal(kRelaxed);
    return ok_;
  }

  // Sends vectors[p] to each peer p, and replaces it by what p sent us. Once for each stage.
  // The bit sets `to` and `from` can leave peers out.
  __device__ void Exchange(int stage, Vector (&vectors)[kRanks], uint32_t to = kAll,
                           uint32_t from = kAll) {
    // The compiler would compute an address anew under each condition, and branch around it.
    Vector* outboxes[kRanks];
    JR_UNROLL for (int p = 0; p < kRanks; ++p) {
      outboxes[p] = Slot(comm_.workspaces[p], stage, comm_.rank);
    }
    Jitter();
    JR_UNROLL for (int p = 0; p < kRanks; ++p) {
      vectors[p].x = min(vectors[p].x, kEmpty - 1);
      vectors[p].z = min(vectors[p].z, kEmpty - 1);
      // After a failed stage, a late peer would take our data for a valid result.
      if (ok_ && IsPeer(p, to)) StoreRelaxed(outboxes[p], vectors[p]);
    }
    ReceiveAll(stage, vectors, from);
  }

  // The same for any bytes. It uses both stages.
  __device__ void ExchangeExactly(Vector (&vectors)[kRanks], uint32_t to = kAll,
                                  uint32_t from = kAll) {
    Vector own = {};
    if (AnyAmbiguous(vectors)) [[unlikely]]
      own = SendLowBits(vectors, to);
    Exchange(0, vectors, to, from);
    if (AnyAmbiguous(vectors)) [[unlikely]]
      RestoreLowBits(vectors, from, own);
  }

  // The first stage of a reduction.
  template <class Format>
  __device__ void ExchangeTerms(Vector (&vectors)[kRanks]) {
    std::is_same_v<Format, Words> ? ExchangeExactly(vectors) : Exchange(0, vectors);
  }

  // Whether all that was received came from this call. If not, the output must be poisoned.
  __device__ bool Close() {
    const bool ok = channel_.Await(kRelaxed, ok_);
    if (ok) channel_.Close();
    return ok;
  }

 private:
  static constexpr uint32_t kEmpty = ~0u, kAll = ~0u;
  static constexpr uint32_t kBufferBytes = LowLatencyBufferBytes(kRanks);

  __device__ bool IsPeer(int p, uint32_t among) const {
    return InGroup<kRanks>(p, comm_.ranks) && p != comm_.rank && (among >> p & 1);
  }
  __device__ static bool IsEmpty(Vector vector) { return max(vector.x, vector.z) == kEmpty; }
  __device__ static bool IsAmbiguous(Vector v) { return max(v.x, v.z) >= kEmpty - 1; }

  __device__ Vector* Slot(std::byte* workspace, int stage, int from) const {
    const uint32_t offset = comm_.layout.low_latency_offset + threadIdx.x * kVectorBytes +
                            (blockIdx.x * 2 + (channel_.epoch() & 1)) * kBufferBytes;
    return reinterpret_cast<Vector*>(workspace + offset) + (stage * kRanks + from) * kThreads;
  }

  // Returns those of this rank's own vector.
  __device__ Vector SendLowBits(const Vector (&vectors)[kRanks], uint32_t to) const {
    Vector own = {};
    JR_UNROLL for (int p = 0; p < kRanks; ++p) {
      if (!IsAmbiguous(vectors[p])) continue;
      const Vector low_bits = {vectors[p].x & 1, 0, vectors[p].z & 1, 0};
      if (p == comm_.rank) own = low_bits;
      if (IsPeer(p, to)) StoreRelaxed(Slot(comm_.workspaces[p], 1, comm_.rank), low_bits);
    }
    return own;
  }

  __device__ void RestoreLowBits(Vector (&vectors)[kRanks], uint32_t from, Vector own) {
    JR_UNROLL for (int p = 0; p < kRanks; ++p) {
      if (!IsAmbiguous(vectors[p])) continue;
      const Vector low_bits = IsPeer(p, from) ? ReceiveOne(1, p) : own;
      vectors[p].x |= low_bits.x;
      vectors[p].z |= low_bits.z;
    }
  }

  __device__ Vector ReceiveOne(int stage, int from) {
    Vector* slot = Slot(comm_.own_workspace, stage, from);
    Vector vector;
    for (SpinTimeout timeout; IsEmpty(vector = LoadRelaxed(slot)) && ok_;) {
      ok_ = timeout.KeepWaiting(comm_, channel_.epoch(), [&] { return from; });
    }
    StoreRelaxed(slot, {kEmpty, kEmpty, kEmpty, kEmpty});
    return vector;
  }

  __device__ void ReceiveAll(int stage, Vector (&vectors)[kRanks], uint32_t senders) {
    Vector* inbox = Slot(comm_.own_workspace, stage, 0);
    auto slot = [&](int from) { return inbox + from * kThreads; };
    Jitter();
    JR_UNROLL for (int p = 0; p < kRanks; ++p) {
      if (IsPeer(p, senders)) vectors[p] = LoadRelaxed(slot(p));
    }
    for (SpinTimeout timeout; ok_ && AnyEmpty(vectors);) {
      JR_UNROLL for (int p = 0; p < kRanks; ++p) {
        if (IsEmpty(vectors[p])) vectors[p] = LoadRelaxed(slot(p));
      }
      ok_ = timeout.KeepWaiting(comm_, channel_.epoch(), [&] { return LastEmpty(vectors); });
    }
    Jitter();
    JR_UNROLL for (int p = 0; p < kRanks; ++p) {
      if (IsPeer(p, senders)) StoreRelaxed(slot(p), {kEmpty, kEmpty, kEmpty, kEmpty});
    }
  }

  __device__ static bool AnyEmpty(const Vector (&vectors)[kRanks]) {
    bool any = false;
    JR_UNROLL for (const Vector& vector : vectors) any |= IsEmpty(vector);
    return any;
  }

  __device__ static bool AnyAmbiguous(const Vector (&vectors)[kRanks]) {
    bool any = false;
    JR_UNROLL for (const Vector& vector : vectors) any |= IsAmbiguous(vector);
    return any;
  }

  __device__ static int LastEmpty(const Vector (&vectors)[kRanks]) {
    int last = 0;
    JR_UNROLL for (int p = 0; p < kRanks; ++p) last = IsEmpty(vectors[p]) ? p : last;
    return last;
  }

  const DeviceComm& comm_;
  Channel channel_;
  bool ok_;
};

}  // namespace jaxreduce::gpu
