// Stands in for cpp/platform/ptx.cuh, whose instructions are PTX.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <cuda/atomic>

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

inline uint64_t Nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline void SyncThreadGroup(int thread_group) { emulator::Barrier(thread_group, blockDim.x); }

inline bool AllInThreadGroup(int thread_group, bool ok) {
  return emulator::Barrier(thread_group, blockDim.x, ok) == blockDim.x;
}

inline void Jitter() { emulator::MaybeStall(); }

}  // namespace jaxreduce::gpu
