// Matmuls that overlap with the arrival of their input or the departure of their result.
//
// A collective matmul is two kernels side by side: the matmul, and a mover, which is the streaming
// all-gather or reduce-scatter on a few SMs that the matmul leaves free. progress.h joins them.
#pragma once

#include <cuda_runtime.h>

#include <chrono>

#include "gpu/comm/communicator.h"
#include "gpu/gemm/gemm.h"

namespace jaxreduce::gpu {

using sm90::Product;

// Whether the card can run these kernels. If so, they are loaded when this returns.
bool PrepareMatmuls(int card);

// The matmul alone, on at most `sms` SMs.
sm90::Gemm PlanMatmul(const Product& product, int sms);

// Reads chunk i of A's rows once signals[i] is not zero, starting with the chunk `pivot`.
sm90::Gemm PlanAsyncInputMatmul(const Product& product, const sm90::Signals& signals, int pivot,
                                int sms);

// A rank's piece must have a multiple of this many rows.
inline constexpr int kPieceRowMultiple = 128;

// `counts` is scratch memory for kMaxProgressCounts words.
// Gathers every rank's `piece` into product.a, which it multiplies as it arrives.
void LaunchAllGatherMatmul(const Group& group, const Endpoint& endpoint, const Product& product,
                           const void* piece, uint32_t* counts, cudaStream_t stream);

// Sums all ranks' product.d as they are computed, and leaves this rank's rows in `piece`.
void LaunchMatmulReduceScatter(const Group& group, const Endpoint& endpoint, const Product& product,
                               Compression compression, void* piece, uint32_t* counts,
                               cudaStream_t stream);

}  // namespace jaxreduce::gpu
