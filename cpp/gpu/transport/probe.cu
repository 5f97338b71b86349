#include <vector>

#include "gpu/transport/probe.h"
#include "platform/launch.h"
#include "platform/memory.h"

namespace jaxreduce::gpu {
namespace {

constexpr int kPatternWords = kPatternBytes / sizeof(uint32_t);

__host__ __device__ uint32_t Pattern(uint32_t i) { return (i + 1) * 0x9e3779b9u; }

__global__ void StorePattern(uint32_t* words) { words[threadIdx.x] = Pattern(threadIdx.x); }

}  // namespace

void WritePattern(int gpu, std::byte* target) {
  OnGpu(gpu, [&] {
    kKernel<StorePattern>.Enqueue(reinterpret_cast<uint32_t*>(target), SetupStream(),
                                  {.grid = 1, .block = kPatternWords});
    Synchronize(SetupStream(), Concat("GPU ", gpu, " can't write to its peer"));
  });
}

bool HoldsPattern(int gpu, const std::byte* memory) {
  std::vector<uint32_t> words(kPatternWords);
  OnGpu(gpu, [&] { Copy(words.data(), memory, kPatternBytes); });
  for (int i = 0; i < kPatternWords; ++i) {
    if (words[i] != Pattern(i)) return false;
  }
  return true;
}

}  // namespace jaxreduce::gpu
