#include <atomic>
#include <mutex>

#include "gpu/gemm/async_input.cuh"
#include "gpu/gemm/async_input.h"
#include "platform/launch.h"
#include "platform/memory.h"
#include "runtime/failure.h"

namespace jaxreduce::gpu {
namespace {

std::atomic<uint32_t*> late_chunk = nullptr;  // host memory, which is never freed

struct CopyParams {
  sm90::Signals signals;
  int chunks;
  const uint16_t* input;
  uint16_t* output;
  int64_t words;
};

// Every float type is a whole number of 16-bit words, and NaN when all bits are set.
__global__ void CopyWhenRaised(const __grid_constant__ CopyParams params) {
  const auto& [signals, chunks, input, output, words] = params;
  const bool ok = __syncthreads_and(AwaitChunks(signals, threadIdx.x, chunks - 1, blockDim.x));
  const int64_t first = blockIdx.x * blockDim.x + threadIdx.x, step = gridDim.x * blockDim.x;
  const int64_t vectors = ok ? words / 8 : 0;
  for (int64_t i = first; i < vectors; i += step) {
    reinterpret_cast<Vector*>(output)[i] =
        LoadBypassingL1(reinterpret_cast<const Vector*>(input) + i);
  }
  for (int64_t i = vectors * 8 + first; i < words; i += step) {
    output[i] = ok ? LoadBypassingL1(input + i) : 0xffff;
  }
}

}  // namespace

void PrepareAsyncInput(int gpu) {
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  if (late_chunk) return;
  OnGpu(gpu, [] {
    late_chunk = reinterpret_cast<uint32_t*>(
        Allocate(sizeof(uint32_t), Placement::kPinnedHost, "a failure record").release());
  });
}

sm90::Signals DescribeSignals(const uint32_t* raised, int chunk_rows,
                              std::chrono::nanoseconds timeout) {
  return {raised, chunk_rows, static_cast<uint64_t>(timeout.count()), late_chunk};
}

void ThrowIfChunkWasLate() {
  uint32_t* record = late_chunk;
  const uint32_t late = record ? std::atomic_ref(*record).exchange(0) : 0;
  if (late != 0) throw DescribeLateChunk(late - 1);
}

void LaunchCopyWhenRaised(const sm90::Signals& signals, int chunks, const void* input, void* output,
                          int64_t bytes, Stream stream) {
  constexpr int kBlocks = 32;  // leaves most SMs to the producer
  const CopyParams params{signals, chunks, static_cast<const uint16_t*>(input),
                          static_cast<uint16_t*>(output), bytes / 2};
  kKernel<CopyWhenRaised>.Enqueue(params, stream, {.grid = kBlocks, .block = kMaxThreads});
}

}  // namespace jaxreduce::gpu
