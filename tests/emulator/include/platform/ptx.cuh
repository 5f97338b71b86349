// Stands in for cpp/platform/ptx.cuh, whose instructions are PTX.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <cuda/atomic>
#include <numeric>

#include "platform/portable.h"

namespace jaxreduce::gpu {

using Vector = uint4;

inline auto HalfOf(const Vector* vector, int half) {
  return cuda::atomic_ref<uint64_t, cuda::thread_scope_system>(
      reinterpret_cast<uint64_t*>(const_cast<Vector*>(vector))[half]);
}

inline void StoreRelaxed(Vector* target, Vector value) {
  const auto halves = BitCast<std::array<uint64_t, 2>>(value);
  HalfOf(target, 0).store(halves[0], cuda::memory_order_relaxed);
  emulator::MaybeStall();  // a vector can tear
  HalfOf(target, 1).store(halves[1], cuda::memory_order_relaxed);
}

inline Vector LoadRelaxed(const Vector* source) {
  return BitCast<Vector>(std::array{HalfOf(source, 0).load(cuda::memory_order_relaxed),
                                    HalfOf(source, 1).load(cuda::memory_order_relaxed)});
}

inline constexpr cuda::memory_order kAfterFinishedAccesses = cuda::memory_order_release;

inline void AwaitStores() {}
inline void FenceSystem() { std::atomic_thread_fence(std::memory_order_seq_cst); }

inline void Prefetch(const void*) {}

// It reads the last one, so that an overrun is found.
inline void PrefetchVectors(const Vector* first, uint32_t count) {
  [[maybe_unused]] const volatile uint32_t last = first[count - 1].w;
}

inline void PrefetchIntoL2(const std::byte* first, uint32_t bytes) {
  PrefetchVectors(reinterpret_cast<const Vector*>(first), bytes / sizeof(Vector));
}

inline float RoughQuotient(float a, float b) { return a / b; }
inline float RoughRoot(float a) { return sqrtf(a); }

template <class Format>
void MultiplyAdd(Vector a, uint2 b, float (&sums)[4]) {
  static thread_local float left[32][16][16], right[32][8][16];  // of each warp, by row and column
  const int warp = threadIdx.x / 32, octet = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
  auto put = [&](float* row, uint32_t first, uint32_t second) {
    for (int i = 0; i < 4; ++i) {
      row[pair + i / 2 * 8 + i % 2] = Format::Widen((i < 2 ? first : second) >> i % 2 * 16);
    }
  };
  put(left[warp][octet], a.x, a.z);
  put(left[warp][octet + 8], a.y, a.w);
  put(right[warp][octet], b.x, b.y);
  emulator::SyncWarp(~0u);
  for (int i = 0; i < 4; ++i) {
    const float *row = left[warp][octet + i / 2 * 8], *column = right[warp][pair + i % 2];
    sums[i] = std::inner_product(row, row + 16, column, sums[i]);
  }
  emulator::SyncWarp(~0u);
}

inline uint64_t Nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline void SyncThreadGroup(int thread_group) { emulator::Barrier(thread_group, blockDim.x); }

inline void SyncWarps(int barrier, int warps) { emulator::Barrier(barrier, warps * 32); }

inline bool AllInThreadGroup(int thread_group, bool ok) {
  return emulator::Barrier(thread_group, blockDim.x, ok) == blockDim.x;
}

inline void Jitter() { emulator::MaybeStall(); }

}  // namespace jaxreduce::gpu
