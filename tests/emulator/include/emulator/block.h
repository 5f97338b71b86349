// What a CUDA thread can ask of the block that it runs in.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "vector_types.h"

extern constinit thread_local uint3 threadIdx, blockIdx;
extern constinit thread_local dim3 blockDim, gridDim;

namespace emulator {

inline unsigned Volume(dim3 shape) { return shape.x * shape.y * shape.z; }

// Lets the block's other threads run.
void Yield();

// Comes before each load that may be part of a spin loop, and yields now and then.
void Poll();

// Rarely, holds this thread back until other blocks have had time to run.
void MaybeStall();

// Waits at the barrier `id` for `threads` threads. Returns how many of them voted true.
unsigned Barrier(unsigned id, unsigned threads, bool vote = true);

void SyncWarp(uint32_t mask);

// Returns the `value` of the lane whose number differs from ours by `lane_bits`.
uint32_t ShuffleXor(uint32_t mask, uint32_t value, unsigned lane_bits);

// Returns a bit for each lane of `mask` that votes true.
uint32_t Votes(uint32_t mask, bool vote);

// Fills a variable in shared memory with garbage, the first time that a block declares it.
void Declare(std::span<std::byte> variable);

void CheckLaunchBounds(unsigned most_threads, unsigned least_blocks = 0);

// Ends all kernels, now and in future.
[[noreturn]] void Trap();

}  // namespace emulator
