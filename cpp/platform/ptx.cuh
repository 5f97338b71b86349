// The instructions that need inline PTX. The emulator has a stand-in for this header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cuda/atomic>

#include "platform/portable.h"

namespace jaxreduce::gpu {

// What a thread moves with one instruction.
using Vector = uint4;

// A vector can tear. These move it as two atomic 8-byte scalars, (x, y) and (z, w), at system
// scope.
__device__ inline void StoreRelaxed(Vector* target, Vector value) {
  const auto halves = BitCast<ulonglong2>(value);
  asm volatile("st.relaxed.sys.global.v2.b64 [%0], {%1, %2};" ::"l"(target), "l"(halves.x),
               "l"(halves.y)
               : "memory");
}

__device__ inline Vector LoadRelaxed(const Vector* source) {
  ulonglong2 halves;
  asm volatile("ld.relaxed.sys.global.v2.b64 {%0, %1}, [%2];"
               : "=l"(halves.x), "=l"(halves.y)
               : "l"(source)
               : "memory");
  return BitCast<Vector>(halves);
}

// The order of a signal that follows only accesses that have finished: those of earlier kernels,
// and loads whose values have been used. It needs no fence. To the emulator it is a release.
inline constexpr cuda::memory_order kAfterFinishedAccesses = cuda::memory_order_relaxed;

// Returns when the thread's earlier stores have arrived, on whichever GPU.
__device__ inline void FenceSystem() { asm volatile("fence.sc.sys;" ::: "memory"); }

// Returns when the thread's earlier stores have left this GPU's queues. It is there to slow it
// down.
__device__ inline void AwaitStores() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

__device__ inline void Prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// Starts to bring vectors into the L2 cache. Only sm_90 and later have an instruction for that.
__device__ inline void PrefetchVectors(const Vector* first, uint32_t count) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first),
               "r"(count * uint32_t{sizeof(Vector)}));
#endif
}

// The same on any GPU, for a multiple of 16 bytes.
__device__ inline void PrefetchIntoL2(const std::byte* first, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  PrefetchVectors(reinterpret_cast<const Vector*>(first), bytes / sizeof(Vector));
#else
  for (uint32_t at = 0; at < bytes; at += 64) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(first + at));
  }
#endif
}

// These two are within 2 units in the last place, and have no branches.
__device__ inline float RoughQuotient(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline float RoughRoot(float a) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(a));
  return a;
}

// A warp's sums[16, 8] += a[16, 16] b[16, 8], on the tensor cores. PTX's manual says which lane has
// which values, under mma.m16n8k16.
template <class Format>
__device__ void MultiplyAdd(Vector a, uint2 b, float (&sums)[4]) {
#define JR_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (Format::kMax == 65504) {
    JR_MMA("f16");
  } else {
    JR_MMA("bf16");
  }
#undef JR_MMA
}

__device__ inline uint64_t Nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// A barrier for one thread group: the threads with the same threadIdx.y.
__device__ inline void SyncThreadGroup(int thread_group) {
  asm volatile("barrier.sync %0, %1;" ::"r"(thread_group), "r"(blockDim.x) : "memory");
}

// A barrier for some whole warps. There are 16 of them, and the thread groups have the first.
__device__ inline void SyncWarps(int barrier, int warps) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(warps * 32) : "memory");
}

// The barrier of a thread group, returning whether every thread passed true.
__device__ inline bool AllInThreadGroup(int thread_group, bool ok) {
  uint32_t all;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; barrier.red.and.pred p, %2, %3, p;"
      " selp.u32 %0, 1, 0, p; }"
      : "=r"(all)
      : "r"(uint32_t{ok}), "r"(thread_group), "r"(blockDim.x)
      : "memory");
  return all;
}

// Marks a place where timing must not matter. The protocol tests stall warps here at random.
__device__ inline void Jitter() {
#ifdef JAXREDUCE_JITTER
  const uint32_t dice = (static_cast<uint32_t>(clock64()) * 0x9e3779b9u) >> 16;
  if (dice % 256 == 0) __nanosleep(dice);
#endif
}

}  // namespace jaxreduce::gpu
