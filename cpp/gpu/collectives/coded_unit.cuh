// What the wire formats that encode have in common.
#pragma once

#include "gpu/collectives/wire.cuh"

namespace jaxreduce::gpu {

inline constexpr int kStagedVectors = 4;  // that a thread exchanges at once

// Shared memory of the calling warp's own. Idle lanes run ahead to its next use, so a lane meets
// the others before it writes outside its own kStagedVectors.
__device__ inline Vector* WarpsStaging() {
  __shared__ Vector staging[kCodedThreads / kWarp][kWarp * kStagedVectors];
  return staging[(threadIdx.y * blockDim.x + threadIdx.x) / kWarp];
}

// A slot is divided into planes, so that a warp's accesses are contiguous. There is a plane for
// each four words of a packet, and for a last two and a last one. These return where they end.
template <int kWords>
__device__ std::byte* SendWords(std::byte* planes, Seat seat, const uint32_t (&w)[kWords]) {
  JR_UNROLL for (int k = 0; k + 4 <= kWords; k += 4) {
    StoreSlot(planes + seat.room * k * 4, seat.i, Vector{w[k], w[k + 1], w[k + 2], w[k + 3]});
  }
  constexpr int kRest = kWords / 4 * 4;
  if constexpr (kWords & 2) {
    StoreSlot(planes + seat.room * kRest * 4, seat.i, uint2{w[kRest], w[kRest + 1]});
  }
  if constexpr (kWords & 1) StoreSlot(planes + seat.room * (kWords - 1) * 4, seat.i, w[kWords - 1]);
  return planes + seat.room * kWords * 4;
}

template <int kWords>
__device__ const std::byte* ReceiveWords(const std::byte* planes, Seat seat,
                                         uint32_t (&w)[kWords]) {
  JR_UNROLL for (int k = 0; k + 4 <= kWords; k += 4) {
    const Vector four = LoadSlot(planes + seat.room * k * 4, seat.i);
    w[k] = four.x, w[k + 1] = four.y, w[k + 2] = four.z, w[k + 3] = four.w;
  }
  constexpr int kRest = kWords / 4 * 4;
  if constexpr (kWords & 2) {
    const auto two = LoadSlot<uint2>(planes + seat.room * kRest * 4, seat.i);
    w[kRest] = two.x, w[kRest + 1] = two.y;
  }
  if constexpr (kWords & 1) {
    w[kWords - 1] = LoadSlot<uint32_t>(planes + seat.room * (kWords - 1) * 4, seat.i);
  }
  return planes + seat.room * kWords * 4;
}

template <class Format>
struct CodedUnit {
  static constexpr bool kIsCoded = true;
  static constexpr int kValues = kUnitValues;
  static constexpr int kVectors = kValues / kValuesPerVector<Format>;
  static constexpr int kStoredVectors = kVectors;

  struct Unit {
    Vector vectors[kVectors];
  };

  // Neighbouring threads are a unit apart. The L1 cache coalesces their loads into whole lines.
  template <class Operand>
  __device__ static Unit Load(Operand operand, int64_t i) {
    Unit unit;
    JR_UNROLL for (int v = 0; v < kVectors; ++v) {
      unit.vectors[v] = LoadOperand(operand, i * kVectors + v);
    }
    return unit;
  }

  // No cache coalesces the stores, so the warp exchanges vectors through shared memory first.
  template <class Operand>
  __device__ static void Store(Operand operand, int64_t i, int lanes, const Unit& unit) {
    constexpr int kRun = kStagedVectors;
    Vector* ours = WarpsStaging();
    auto at = [&](int k) -> Vector& { return ours[k ^ (k >> 3 & (kRun - 1))]; };  // across banks
    const int lane = Lane();
    const uint32_t mask = ~0u >> (kWarp - lanes);
    const int64_t warps_first = (i - lane) * kVectors;
    JR_UNROLL for (int first = 0; first < kVectors; first += kRun) {
      JR_UNROLL for (int v = 0; v < kRun; ++v) at(lane * kRun + v) = unit.vectors[first + v];
      __syncwarp(mask);
      JR_UNROLL for (int v = 0; v < kRun; ++v) {
        const uint32_t k = lane + v * lanes;
        StoreOperand(operand, warps_first + (k / kRun * kVectors + first + k % kRun), at(k));
      }
      __syncwarp(mask);
    }
  }

  __device__ static void Widen(const Unit& unit, float* values) {
    JR_UNROLL for (int v = 0; v < kVectors; ++v) {
      gpu::Widen<Format>(unit.vectors[v], values + v * kValuesPerVector<Format>);
    }
  }

  __device__ static Unit Narrow(const float* values) {
    Unit unit;
    JR_UNROLL for (int v = 0; v < kVectors; ++v) {
      unit.vectors[v] = Round<Format>(values + v * kValuesPerVector<Format>);
    }
    return unit;
  }
};

}  // namespace jaxreduce::gpu
