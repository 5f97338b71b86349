// What nvcc gives a .cu file without being asked. The build includes this first.
#pragma once

#include <math.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <concepts>
#include <type_traits>

#include "cuda_bf16.h"
#include "cuda_fp16.h"
#include "cuda_runtime.h"
#include "emulator/block.h"

inline int __syncthreads_count(int vote) {
  return emulator::Barrier(0, emulator::Volume(blockDim), vote);
}
inline int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
inline void __syncthreads() { __syncthreads_count(true); }
inline void __syncwarp(unsigned mask = ~0u) { emulator::SyncWarp(mask); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_bits) {
  return std::bit_cast<T>(emulator::ShuffleXor(mask, std::bit_cast<uint32_t>(value), lane_bits));
}

inline unsigned __reduce_max_sync(unsigned mask, unsigned value) {
  for (int bit = 1; bit < 32; bit *= 2) value = std::max(value, __shfl_xor_sync(mask, value, bit));
  return value;
}

inline unsigned __reduce_add_sync(unsigned mask, unsigned value) {
  for (int bit = 1; bit < 32; bit *= 2) value += __shfl_xor_sync(mask, value, bit);
  return value;
}

inline unsigned __ballot_sync(unsigned mask, bool vote) { return emulator::Votes(mask, vote); }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  return __shfl_xor_sync(mask, value, lane ^ (threadIdx.y * blockDim.x + threadIdx.x) % 32);
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline constexpr auto kOnEachByte = [](auto op) {
  return [op](unsigned a, unsigned b) {
    unsigned result = 0;
    for (int at = 0; at < 32; at += 8) result |= (op(a >> at & 0xff, b >> at & 0xff) & 0xff) << at;
    return result;
  };
};
inline constexpr auto __vadd4 = kOnEachByte([](unsigned a, unsigned b) { return a + b; });
inline constexpr auto __vsub4 = kOnEachByte([](unsigned a, unsigned b) { return a - b; });
inline constexpr auto __vminu4 = kOnEachByte([](unsigned a, unsigned b) { return a < b ? a : b; });
inline constexpr auto __vmaxu4 = kOnEachByte([](unsigned a, unsigned b) { return a > b ? a : b; });

inline int __ffs(unsigned bits) { return bits ? std::countr_zero(bits) + 1 : 0; }
inline int __popc(unsigned bits) { return std::popcount(bits); }

inline void __nanosleep(unsigned) { emulator::Yield(); }
inline long long clock64() { return std::chrono::steady_clock::now().time_since_epoch().count(); }
inline void __threadfence() { std::atomic_thread_fence(std::memory_order_seq_cst); }
[[noreturn]] inline void __trap() { emulator::Trap(); }

template <class T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  return std::atomic_ref(*address).fetch_add(value, std::memory_order_relaxed);
}

inline void atomicMax(unsigned* address, unsigned value) {
  std::atomic_ref word(*address);
  for (unsigned old = word; old < value && !word.compare_exchange_weak(old, value);) {
  }
}

// Hints to the caches mean nothing here.
auto __ldg(const auto* address) { return *address; }
auto __ldcg(const auto* address) { return *address; }
auto __ldcs(const auto* address) { return *address; }
void __stcg(auto* address, auto value) { *address = value; }
void __stcs(auto* address, auto value) { *address = value; }

auto min(std::integral auto a, std::integral auto b) { return a < b ? a : b; }
auto max(std::integral auto a, std::integral auto b) { return a < b ? b : a; }

// The build forbids contraction, so each of these rounds once.
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fsqrt_rn(float a) { return sqrtf(a); }
inline float rsqrtf(float a) { return 1 / sqrtf(a); }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }

namespace emulator {

// translate.sed puts this after each declaration of shared memory.
void Share(auto&... variables) { (Declare(std::as_writable_bytes(std::span(&variables, 1))), ...); }

// translate.sed turns a launch with chevrons into `kernel * Chevrons(grid, block)(arguments)`.
inline auto Chevrons(dim3 grid, dim3 block, size_t shared_bytes = 0, cudaStream_t stream = {}) {
  const cudaLaunchConfig_t config{grid, block, shared_bytes, stream, nullptr, 0};
  return [=](auto... arguments) {
    return [=](auto kernel) { cudaLaunchKernelEx(&config, kernel, arguments...); };
  };
}

template <class... Parameters>
void operator*(void (*kernel)(Parameters...), auto launch) {
  launch(kernel);
}

}  // namespace emulator
