// Device functions that only NVIDIA's compiler has, under names that say what they do.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cuda/atomic>

#include "platform/arch.h"
#include "platform/portable.h"
#include "platform/ptx.cuh"

namespace jaxreduce::gpu {

using MemoryOrder = cuda::memory_order;
inline constexpr MemoryOrder kRelaxed = cuda::memory_order_relaxed;
inline constexpr MemoryOrder kAcquire = cuda::memory_order_acquire;
inline constexpr MemoryOrder kRelease = cuda::memory_order_release;

// For every signal between ranks. A peer is another GPU, although in a test it may be the same one.
template <class Word>
using SystemAtomic = cuda::atomic_ref<Word, cuda::thread_scope_system>;

// For signals between two kernels of one rank.
template <class Word>
using DeviceAtomic = cuda::atomic_ref<Word, cuda::thread_scope_device>;

// For data that is used once. The caches evict it first.
template <class Word>
__device__ Word LoadStreaming(const Word* source) {
  return __ldcs(source);
}

template <class Word>
__device__ void StoreStreaming(Word* target, Word value) {
  __stcs(target, value);
}

// For data that other SMs write or read, because the L1 caches are not coherent.
template <class Word>
__device__ Word LoadBypassingL1(const Word* source) {
  return __ldcg(source);
}

template <class Word>
__device__ void StoreBypassingL1(Word* target, Word value) {
  __stcg(target, value);
}

using BFloat16Pair = __nv_bfloat162;
using Float16Pair = __half2;

// Each rounds two values to nearest even with one instruction.
__device__ inline uint32_t RoundBFloat16Pair(float low, float high) {
  return BitCast<uint32_t>(__floats2bfloat162_rn(low, high));
}

__device__ inline uint32_t RoundFloat16Pair(float low, float high) {
  return BitCast<uint32_t>(__floats2half2_rn(low, high));
}

// Every lane gets the result of these three. The last has a bit for each lane.
__device__ inline uint32_t WarpMax(uint32_t value) { return __reduce_max_sync(~0u, value); }
__device__ inline uint32_t WarpSum(uint32_t value) { return __reduce_add_sync(~0u, value); }
__device__ inline uint32_t WarpVotes(bool vote, uint32_t lanes = ~0u) {
  return __ballot_sync(lanes, vote);
}

// Every lane gets it. It is a binary tree, neighbours first.
__device__ inline float SumOfWarp(float value) {
  JR_UNROLL for (int distance = 1; distance < kWarp; distance *= 2) {
    value += __shfl_xor_sync(~0u, value, distance);
  }
  return value;
}

__device__ inline void Sleep(uint32_t nanoseconds) { __nanosleep(nanoseconds); }

// Ends the kernel, and the process's use of the GPU, with an error.
__device__ inline void Trap() { __trap(); }

// Lets the stream's next kernel start, if it was launched with LaunchShape::beside_previous.
__device__ inline void AllowNextKernel() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// In such a kernel: waits until the previous one has ended.
__device__ inline void AwaitPreviousKernel() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

}  // namespace jaxreduce::gpu
