// The physical GPUs. XLA counts devices; several devices may be one GPU.
#pragma once

#include <cstddef>
#include <future>
#include <string>
#include <utility>

#include "platform/check.h"

namespace jaxreduce::gpu {

// The CUDA runtime's number for the GPU behind one of this process's devices.
int GpuOf(int device);
int GpuOfOrdinal(int ordinal);

// Its PCI address, which is the same in every process of the host.
std::string BusOf(int gpu);

// How many of XLA's devices are this GPU.
int DevicesOn(int gpu);

inline int GpuAttribute(int gpu, cudaDeviceAttr attribute) {
  int value = 0;
  Check(cudaDeviceGetAttribute(&value, attribute, gpu), "can't query GPU ", gpu);
  return value;
}

// From best to worst.
enum class Interconnect { kSameGpu, kNvLink, kPcie, kHidden };

// Lets kernels on GPU `from` write to GPU `to`, and proves it once by writing a pattern.
// Throws an Error with the reason if they can't.
Interconnect Connect(int from, int to);

// The same for a GPU of another process, without the proof. kHidden is one that we can't see.
Interconnect InterconnectTo(int from, const std::string& bus);

// Some systems claim peer access and then drop the writes (an IOMMU or PCIe ACS in the way).
inline constexpr int kPatternBytes = 4096;
void WritePattern(int gpu, std::byte* target);
bool HoldsPattern(int gpu, const std::byte* memory);

// Runs `work` with `GPU` current. It gets a thread of its own, because the caller's may be one of
// XLA's, whose current context and capture mode must stay as they are.
template <class Work>
auto OnGpu(int gpu, Work work) {
  auto select_and_work = [&] {
    Check(cudaSetDevice(gpu), "can't use GPU ", gpu);
    return work();
  };
  return std::async(std::launch::async, select_and_work).get();
}

}  // namespace jaxreduce::gpu
