// Tests of the emulator itself. What must abort, or needs a second process, runs this file again.
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "platform/check.h"
#include "platform/memory.h"
#include "runner.h"

namespace jaxreduce::gpu {
namespace {

// Returns all that this program prints when it is given `argument`.
std::string RunChild(const std::string& argument) {
  FILE* child = popen(Concat("/proc/", getpid(), "/exe --child ", argument, " 2>&1").c_str(), "r");
  std::string output;
  for (int c; (c = std::fgetc(child)) != EOF;) output += c;
  pclose(child);
  return output;
}

__global__ void SumBlock(float* sums) {
  __shared__ float of_warps[4];
  float sum = blockIdx.x + threadIdx.y * 32 + threadIdx.x;
  for (int bit = 16; bit > 0; bit /= 2) sum += __shfl_xor_sync(~0u, sum, bit);
  if (threadIdx.x == 7) of_warps[threadIdx.y] = sum;
  __syncthreads();
  if (threadIdx.x + threadIdx.y > 0) return;
  sums[blockIdx.x] = of_warps[0] + of_warps[1] + of_warps[2] + of_warps[3];
}

void WavesOfBlocks() {
  float sums[100];
  SumBlock<<<100, dim3(32, 4)>>>(sums);
  Check(cudaDeviceSynchronize(), "a kernel failed");
  for (int i = 0; i < 100; ++i) Expect(sums[i] == 128 * i + 127 * 64, "a block's sum");
}

__global__ void ReadBeforeWriting(uint32_t* seen, uint32_t written) {
  __shared__ uint32_t first[1], second;
  seen[2 * blockIdx.x] = first[0];
  seen[2 * blockIdx.x + 1] = second;
  first[0] = second = written;
}

void SharedMemoryStartsAsGarbage() {
  uint32_t seen[200];
  ReadBeforeWriting<<<100, 1>>>(seen, 42);
  Check(cudaDeviceSynchronize(), "a kernel failed");
  Expect(std::ranges::count(seen, 42u) == 0, "nothing from an earlier block");
  for (uint32_t word : {0u, 1u, ~0u}) Expect(std::ranges::count(seen, word) > 0, Concat(word));
}

void MemoryIsSharedWithAnotherProcess() {
  const Memory memory = Allocate(1000, Placement::kDevice, "a test");
  cudaIpcMemHandle_t handle;
  Check(cudaIpcGetMemHandle(&handle, memory.get()), "can't export");
  void* mapped;
  Expect(cudaIpcOpenMemHandle(&mapped, handle, 0) != cudaSuccess, "no import by the exporter");
  std::string letters;
  for (uint8_t byte : handle.reserved) letters += {char('a' + byte / 16), char('a' + byte % 16)};
  const std::string output = RunChild(letters);
  Expect(output.empty() && memory.get()[999] == std::byte{42}, "the child's bytes. " + output);
}

void FillImported(const std::string& letters) {
  cudaIpcMemHandle_t handle;
  for (size_t i = 0; i < sizeof(handle); ++i) {
    handle.reserved[i] = (letters[2 * i] - 'a') * 16 + letters[2 * i + 1] - 'a';
  }
  void* mapped;
  Check(cudaIpcOpenMemHandle(&mapped, handle, cudaIpcMemLazyEnablePeerAccess), "can't import");
  Fill(mapped, 42, 1000);
  Check(cudaIpcCloseMemHandle(mapped), "can't close");
}

__global__ void __launch_bounds__(64) Copy(const uint4* from, uint4* to) { *to = *from; }

__global__ void Diverge() {
  if (threadIdx.x != 5) __syncthreads();
}

void MistakesAbort() {
  for (auto [mistake, words] : {std::pair{"misaligned", "misaligned address"},
                                {"huge_block", "can't have 1025 threads"},
                                {"beyond_bounds", "at most 64 threads"},
                                {"divergent", "not all of its threads reach"}}) {
    const std::string output = RunChild(mistake);
    Expect(output.find(words) != std::string::npos, Concat("'", words, "' in: ", output));
  }
}

void BeTheChild(const std::string& argument) {
  static uint4 vectors[2];
  if (argument == "misaligned") {
    Copy<<<1, 1>>>(vectors, reinterpret_cast<uint4*>(&vectors[0].z));
  } else if (argument == "huge_block") {
    Diverge<<<1, 1025>>>();
  } else if (argument == "beyond_bounds") {
    Copy<<<1, 96>>>(vectors, vectors + 1);
  } else if (argument == "divergent") {
    Diverge<<<1, 64>>>();
  } else {
    FillImported(argument);
  }
  cudaDeviceSynchronize();
}

}  // namespace
}  // namespace jaxreduce::gpu

int main(int argc, char** argv) {
  using namespace jaxreduce::gpu;
  if (argc == 3 && std::strcmp(argv[1], "--child") == 0) {
    BeTheChild(argv[2]);
    return 0;
  }
  return jaxreduce::RunTests(
      argc, argv,
      {{"waves_of_blocks", WavesOfBlocks},
       {"shared_memory_starts_as_garbage", SharedMemoryStartsAsGarbage},
       {"memory_is_shared_with_another_process", MemoryIsSharedWithAnotherProcess},
       {"mistakes_abort", MistakesAbort}});
}
