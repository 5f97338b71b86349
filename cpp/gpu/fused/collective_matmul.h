// Matmuls that overlap with the arrival of their input or the departure of their result.
//
// A collective matmul is two kernels side by side: the matmul, and a communication kernel, which is
// the streaming all-gather or reduce-scatter on a few SMs that the matmul leaves free. progress.h
// joins them.
#pragma once

#include <cuda_runtime.h>

#include <chrono>

#include "gpu/comm/communicator.h"
#include "gpu/gemm/gemm.h"

namespace jaxreduce::gpu {

using sm90::GemmArgs;

// Whether the GPU can run these kernels. If so, they are loaded when this returns.
bool PrepareMatmuls(int gpu);

// The matmul alone, on at most `sms` SMs.
sm90::Gemm PlanMatmul(const GemmArgs& args, int sms);

// Reads chunk i of A's rows once signals[i] is not zero, starting with the chunk `pivot`.
sm90::Gemm PlanAsyncInputMatmul(const GemmArgs& args, const sm90::Signals& signals, int pivot,
                                int sms);

// A rank's chunk must have a multiple of this many rows.
inline constexpr int kChunkRowMultiple = 128;

// `counts` is scratch memory for kMaxProgressCounts words.
// Gathers every rank's `chunk` into product.a, which it multiplies as it arrives.
void LaunchAllGatherMatmul(const Communicator& comm, const DeviceComm& device_comm,
                           const GemmArgs& args, const void* chunk, uint32_t* counts,
                           cudaStream_t stream);

// Sums all ranks' product.d as they are computed, and leaves this rank's rows in `chunk`.
void LaunchMatmulReduceScatter(const Communicator& comm, const DeviceComm& device_comm,
                               const GemmArgs& args, Compression compression, void* chunk,
                               uint32_t* counts, cudaStream_t stream);

}  // namespace jaxreduce::gpu
