// How values travel in the streaming two-shot kernels. A thread handles one Unit of an operand at a
// time, and sends it as one Packet. The two codecs here have the same members.
#pragma once

#include "core/codecs/block_int.h"
#include "gpu/collectives/params.h"
#include "gpu/protocol/vector.cuh"

namespace jaxreduce::gpu {

// Values travel as they are.
template <class Format>
struct Plain {
  using Unit = Vector;
  using Packet = Vector;

  static constexpr Geometry kGeometry = GeometryOf(Compression::kNone, 0);
  static constexpr bool kLossy = false;
  static constexpr int kUnitDepth = 8;  // how many loads a thread has registers for
  static constexpr int kPacketDepth = 8;

  __device__ static Unit Load(const void* operand, int64_t i) { return LoadOperand(operand, i); }

  // The first `lanes` threads of a warp store consecutive units together.
  __device__ static void Store(void* operand, int64_t i, int /*lanes*/, Unit unit) {
    StoreOperand(operand, i, unit);
  }

  __device__ static Packet Encode(Unit unit) { return unit; }
  __device__ static Unit Decode(Packet packet) { return packet; }

  __device__ static void Send(void* slot, uint32_t /*tile*/, uint32_t i, Packet packet) {
    StoreSlot(slot, i, packet);
  }

  __device__ static Packet Receive(const void* slot, uint32_t /*tile*/, uint32_t i) {
    return LoadSlot(slot, i);
  }

  struct Sum : VectorSum<Format> {
    __device__ Unit TakeUnit(const Divisor& divisor) { return this->Take(divisor); }
    __device__ Packet TakePacket(const Divisor& divisor) { return this->Take(divisor); }
  };
};

// A thread quantizes a whole block in its registers, with the code that the CPU uses.
template <class Format, int kBits>
struct Quantized {
  static constexpr int kVectors = kBlockValues / kValuesPerVector<Format>;

  struct Unit {
    Vector vectors[kVectors];
  };
  using Packet = Block<kBits>;

  static constexpr Geometry kGeometry =
      GeometryOf(Compression{kBits}, sizeof(typename Format::Bits));
  static constexpr bool kLossy = true;
  static constexpr int kUnitDepth = 8 / kVectors;
  static constexpr int kPacketDepth = 4;

  // Neighbouring threads are a block apart. The L1 cache joins their loads into whole lines.
  __device__ static Unit Load(const void* operand, int64_t i) {
    Unit unit;
    JR_UNROLL for (int v = 0; v < kVectors; ++v) {
      unit.vectors[v] = LoadOperand(operand, i * kVectors + v);
    }
    return unit;
  }

  // Nothing joins stores, so the warp trades vectors through shared memory first.
  __device__ static void Store(void* operand, int64_t i, int lanes, const Unit& unit) {
    constexpr int kRun = 4;  // vectors that a thread trades at once
    __shared__ Vector staging[kGeometry.threads / kWarp][kWarp * kRun];
    Vector* ours = staging[(threadIdx.y * blockDim.x + threadIdx.x) / kWarp];
    auto at = [&](int k) -> Vector& { return ours[k ^ (k >> 3 & (kRun - 1))]; };  // across banks
    const int lane = threadIdx.x % kWarp;
    const uint32_t mask = ~0u >> (kWarp - lanes);
    Vector* output = static_cast<Vector*>(operand) + (i - lane) * kVectors;
    JR_UNROLL for (int first = 0; first < kVectors; first += kRun) {
      JR_UNROLL for (int v = 0; v < kRun; ++v) at(lane * kRun + v) = unit.vectors[first + v];
      __syncwarp(mask);
      JR_UNROLL for (int v = 0; v < kRun; ++v) {
        const uint32_t k = lane + v * lanes;
        StoreOperand(output, k / kRun * kVectors + first + k % kRun, at(k));
      }
      __syncwarp(mask);
    }
  }

  __device__ static Packet Encode(const Unit& unit) {
    float values[kBlockValues];
    JR_UNROLL for (int v = 0; v < kVectors; ++v) {
      Widen<Format>(unit.vectors[v], values + v * kValuesPerVector<Format>);
    }
    return Packet::Encode(values);
  }

  __device__ static Unit Decode(const Packet& packet) {
    float values[kBlockValues];
    packet.template Decode<Format>(values);
    return Narrow(values);
  }

  // A slot has three planes, so that a warp's accesses are contiguous: each packet's first four
  // words, its other words, and its scale.
  __device__ static void Send(void* slot, uint32_t tile, uint32_t i, const Packet& packet) {
    const uint32_t* w = packet.words;
    std::byte* bytes = static_cast<std::byte*>(slot);
    StoreSlot(bytes, i, Vector{w[0], w[1], w[2], w[3]});
    if constexpr (kBits == 8) StoreSlot(bytes + tile * 16, i, Vector{w[4], w[5], w[6], w[7]});
    if constexpr (kBits == 6) StoreSlot(bytes + tile * 16, i, uint2{w[4], w[5]});
    StoreSlot(bytes + tile * sizeof(packet.words), i, packet.scale);
  }

  __device__ static Packet Receive(const void* slot, uint32_t tile, uint32_t i) {
    const std::byte* bytes = static_cast<const std::byte*>(slot);
    const Vector a = LoadSlot(bytes, i);
    const auto scale = LoadSlot<uint16_t>(bytes + tile * sizeof(Packet::words), i);
    if constexpr (kBits == 8) {
      const Vector b = LoadSlot(bytes + tile * 16, i);
      return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}, scale};
    } else if constexpr (kBits == 6) {
      const auto b = LoadSlot<uint2>(bytes + tile * 16, i);
      return {{a.x, a.y, a.z, a.w, b.x, b.y}, scale};
    } else {
      return {{a.x, a.y, a.z, a.w}, scale};
    }
  }

  struct Sum : BlockSum<kBits> {
    __device__ Unit TakeUnit(const Divisor& divisor) {
      float values[kBlockValues];
      this->template Take<Format>(divisor, values);
      return Narrow(values);
    }

    __device__ Packet TakePacket(const Divisor& divisor) {
      float values[kBlockValues];
      this->template Take<Format>(divisor, values);
      return Packet::Encode(values);
    }
  };

 private:
  __device__ static Unit Narrow(const float (&values)[kBlockValues]) {
    Unit unit;
    JR_UNROLL for (int v = 0; v < kVectors; ++v) {
      unit.vectors[v] = Round<Format>(values + v * kValuesPerVector<Format>);
    }
    return unit;
  }
};

}  // namespace jaxreduce::gpu
