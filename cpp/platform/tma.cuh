// The TMA unit's loads, and the barriers that they signal. The emulator has a stand-in for this.
#pragma once

#include <cstdint>

#include "platform/tensor_map.h"

#if __CUDA_ARCH__ >= 900
#define JR_ON_SM90(...) asm volatile(__VA_ARGS__ : "memory")
#else
#define JR_ON_SM90(...)
#endif

namespace jaxreduce::gpu {

__device__ inline uint32_t SharedAddress(const void* address) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(address));
}

// The launch must have given the block sizeof(Contents) + alignof(Contents) bytes.
template <class Contents>
__device__ Contents& DynamicSharedMemory() {
  extern __shared__ std::byte dynamic_shared_memory[];
  const uint32_t gap = -SharedAddress(dynamic_shared_memory) % alignof(Contents);
  return *reinterpret_cast<Contents*>(dynamic_shared_memory + gap);
}

// In shared memory. A phase ends when its threads, and the bytes that they expect, have arrived.
struct PhaseBarrier {
  uint64_t word;
};

__device__ inline void InitBarrier(PhaseBarrier& barrier, int arrivals) {
  JR_ON_SM90("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(SharedAddress(&barrier)),
             "r"(arrivals));
}

// Comes between their initialization and a barrier of the block.
__device__ inline void PublishBarriers() {
  JR_ON_SM90("fence.mbarrier_init.release.cluster;" ::"n"(0));
}

// Comes between a thread's reads of shared memory and the arrival that lets a copy overwrite it.
// The TMA unit is another proxy, so an arrival alone does not wait for those reads.
__device__ inline void FinishReads() { JR_ON_SM90("fence.proxy.async.shared::cta;" ::"n"(0)); }

__device__ inline void Arrive(PhaseBarrier& barrier) {
  JR_ON_SM90("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(SharedAddress(&barrier)));
}

// It also arrives.
__device__ inline void ExpectBytes(PhaseBarrier& barrier, int bytes) {
  JR_ON_SM90(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(SharedAddress(&barrier)),
      "r"(bytes));
}

// Until that phase has ended. They count from 0, and the next one must not have ended too.
__device__ inline void AwaitPhase(PhaseBarrier& barrier, int phase) {
  JR_ON_SM90(
      "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; "
      "}" ::"r"(SharedAddress(&barrier)),
      "r"(phase & 1));
}

__device__ inline void PrefetchTensorMap(const TensorMap& map) {
  JR_ON_SM90("prefetch.tensormap [%0];" ::"l"(&map));
}

// Starts to copy the box with that corner. The L2 cache evicts first what is read only once.
__device__ inline void CopyBox(void* target, const TensorMap& map, int column, int row, int layer,
                               PhaseBarrier& barrier, bool is_read_once) {
  [[maybe_unused]] const uint64_t policy =
      is_read_once ? 0x12f0'0000'0000'0000 : 0x1000'0000'0000'0000;
  JR_ON_SM90(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(SharedAddress(target)),
      "l"(&map), "r"(column), "r"(row), "r"(layer), "r"(SharedAddress(&barrier)), "l"(policy));
}

}  // namespace jaxreduce::gpu

#undef JR_ON_SM90
