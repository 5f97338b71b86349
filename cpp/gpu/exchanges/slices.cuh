// The Flow of an exchange that copies slices of bytes.
#pragma once

#include "gpu/exchanges/kernel.cuh"

namespace jaxreduce::gpu {

struct Outgoing {
  const std::byte* source;
  uint32_t bytes;
};

struct Crossing {
  std::byte* target;
  const std::byte* source;
  uint32_t bytes;
};

struct Incoming {
  std::byte* target;
  uint32_t bytes;
};

// `Slices` has the other members of a Flow, and the lengths of the streams, StripsTo(p) and
// StripsFrom(p). It finds a strip with Out(p, strip), In(p, strip) and Lent(p, strip, peer).
template <class Slices, class WireFormat>
struct SliceFlow : Slices {
  using Wire = WireFormat;
  using Slices::Slices;

  __device__ uint32_t Strips(int p) const {
    return Slices::kWritesToPeers ? this->StripsTo(p) : this->StripsFrom(p);
  }

  __device__ void Move(int p, uint32_t strip, const PeerBuffers* peers) const {
    const auto [target, source, bytes] = this->Lent(p, strip, peers[p]);
    if (!CopiesUnaligned(target, source, bytes)) {
      Strip<Wire>(this->plan(), bytes).Load(source).Store(target);
    }
  }

  __device__ void Send(int p, uint32_t strip, std::byte* packet) const {
    if (strip >= this->StripsTo(p)) return;
    const auto [source, bytes] = this->Out(p, strip);
    if (!CopiesUnaligned(packet, source, bytes)) {
      Strip<Wire>(this->plan(), bytes).Load(source).Send(packet);
    }
  }

  __device__ void Receive(int p, uint32_t strip, const std::byte* packet) const {
    if (strip >= this->StripsFrom(p)) return;
    const auto [target, bytes] = this->In(p, strip);
    if (!CopiesUnaligned(target, packet, bytes)) {
      Strip<Wire>(this->plan(), bytes).Receive(packet).Store(target);
    }
  }

 private:
  __device__ static bool CopiesUnaligned(std::byte* target, const std::byte* source,
                                         uint32_t bytes) {
    if (Wire::kIsCoded || AreAligned(target, source, bytes)) [[likely]]
      return false;
    CopyUnaligned(target, source, bytes);
    return true;
  }
};

}  // namespace jaxreduce::gpu
