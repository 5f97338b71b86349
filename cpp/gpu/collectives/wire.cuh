// The wire formats of the Simple protocol's kernels. A thread handles one Unit of an operand at a
// time, and sends it as one Packet. Those in coded_wire.cuh have the same members as Plain. An
// operand is whatever LoadOperand or StoreOperand takes.
#pragma once

#include "gpu/collectives/params.h"
#include "gpu/protocol/vector.cuh"

namespace jaxreduce::gpu {

// Where a thread's packet lies in a slot that has room for `room`. The first `lanes` threads of a
// warp send or receive consecutive packets together.
struct Seat {
  uint32_t room;
  uint32_t i;
  int lanes;
};

// How many threads of the warp that has unit i have a unit, if there are `size` in all.
__device__ inline int LanesAt(uint32_t i, uint32_t size) {
  return min(size - i / kWarp * kWarp, uint32_t{kWarp});
}

__device__ inline uint32_t Lane() { return threadIdx.x % kWarp; }

// Values are sent unchanged.
template <class Format>
struct Plain {
  using Unit = Vector;
  using Packet = Vector;

  static constexpr Geometry kGeometry = kPlainGeometry;
  static constexpr bool kIsCoded = false;
  static constexpr int kValues = kValuesPerVector<Format>;  // in a unit
  static constexpr int kStoredVectors = 1;                  // that a unit becomes in the output
  static constexpr int kUnitDepth = 8;  // how many loads a thread has registers for
  static constexpr int kPacketDepth = 8;

  template <class Operand>
  __device__ static Unit Load(Operand operand, int64_t i) {
    return LoadOperand(operand, i);
  }

  // The first `lanes` threads of a warp store consecutive units together.
  template <class Operand>
  __device__ static void Store(Operand operand, int64_t i, int /*lanes*/, Unit unit) {
    StoreOperand(operand, i, unit);
  }

  __device__ static void Widen(Unit unit, float* values) { gpu::Widen<Format>(unit, values); }
  __device__ static Unit Narrow(const float* values) { return Round<Format>(values); }

  __device__ static Packet Encode(Unit unit) { return unit; }
  __device__ static Unit Decode(Packet packet) { return packet; }

  __device__ static void Send(void* slot, Seat seat, Packet packet) {
    StoreSlot(slot, seat.i, packet);
  }

  __device__ static Packet Receive(const void* slot, Seat seat) { return LoadSlot(slot, seat.i); }

  struct Sum : VectorSum<Format> {
    using VectorSum<Format>::VectorSum;
    __device__ Unit TakeUnit() { return this->Take(); }
    __device__ Packet TakePacket() { return this->Take(); }
  };
};

}  // namespace jaxreduce::gpu
