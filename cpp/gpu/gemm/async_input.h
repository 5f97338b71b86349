// Input that the caller's producer is still writing. It comes in chunks, each with a signal.
#pragma once

#include <chrono>
#include <cstdint>

#include "gpu/gemm/gemm.h"

namespace jaxreduce::gpu {

// Call this before the first launch. It allocates the process's record of a late chunk.
void PrepareAsyncInput(int gpu);

sm90::Signals DescribeSignals(const uint32_t* raised, int chunk_rows,
                              std::chrono::nanoseconds timeout);

// Throws, once, if a kernel has given up on a signal since the last time.
void ThrowIfChunkWasLate();

// For a matmul that can't wait by itself: copies the input once all signals are raised.
void LaunchCopyWhenRaised(const sm90::Signals& signals, int chunks, const void* input, void* output,
                          int64_t bytes, Stream stream);

}  // namespace jaxreduce::gpu
