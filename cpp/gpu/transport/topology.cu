#include <dlfcn.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "gpu/transport/topology.h"
#include "platform/memory.h"
#include "runtime/devices.h"

namespace jaxreduce::gpu {
namespace {

// XLA finds its devices through these two symbols of the driver, so we ask the same two. The CUDA
// runtime goes round them, and would disagree with XLA where one GPU is shown as several.
const std::vector<int>& Gpus() {
  static const std::vector<int> gpus = [] {
    void* driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (driver == nullptr) throw Error("can't load the CUDA driver: ", dlerror());
    int count = 0;
    Check(cudaGetDeviceCount(&count), "can't start CUDA");
    const auto get_count = reinterpret_cast<int (*)(int*)>(dlsym(driver, "cuDeviceGetCount"));
    const auto get_gpu = reinterpret_cast<int (*)(int*, int)>(dlsym(driver, "cuDeviceGet"));
    if (get_count(&count) != 0) throw Error("the CUDA driver can't count its devices");
    std::vector<int> found(count);
    for (int ordinal = 0; ordinal < count; ++ordinal) {
      if (get_gpu(&found[ordinal], ordinal) != 0) throw Error("can't find device ", ordinal);
    }
    return found;
  }();
  return gpus;
}

constexpr int kPatternWords = kPatternBytes / sizeof(uint32_t);

__host__ __device__ uint32_t Pattern(uint32_t i) { return (i + 1) * 0x9e3779b9u; }

__global__ void StorePattern(uint32_t* words) { words[threadIdx.x] = Pattern(threadIdx.x); }

void Verify(int from, int to) {
  // Never freed: freeing waits for running kernels, and holds up the launches they wait for.
  std::byte* target = OnGpu(to, [] {
    return Allocate(kPatternBytes, Placement::kDevice, "a test of peer access").release();
  });
  WritePattern(from, target);
  if (!HoldsPattern(to, target)) throw Error("writes from GPU ", from, " don't reach GPU ", to);
}

// NVLink carries atomics and PCIe doesn't, which tells them apart without NVML.
Interconnect InterconnectBetween(int from, int to) {
  if (from == to) return Interconnect::kSameGpu;
  int atomics = 0;
  Check(cudaDeviceGetP2PAttribute(&atomics, cudaDevP2PAttrNativeAtomicSupported, from, to),
        "can't query the link between two GPUs");
  return atomics ? Interconnect::kNvLink : Interconnect::kPcie;
}

void EnableAccess(int from, int to) {
  int possible = 0;
  Check(cudaDeviceCanAccessPeer(&possible, from, to), "can't query peer access");
  if (!possible) throw Error("GPU ", from, " has no peer access to GPU ", to);
  const cudaError_t status = OnGpu(from, [&] { return cudaDeviceEnablePeerAccess(to, 0); });
  if (status != cudaErrorPeerAccessAlreadyEnabled) {
    Check(status, "can't enable peer access from GPU ", from, " to GPU ", to);
  }
}

}  // namespace

int GpuOfOrdinal(int ordinal) {
  if (ordinal < 0 || ordinal >= std::ssize(Gpus())) throw Error("there is no GPU ", ordinal);
  return Gpus()[ordinal];
}

int GpuOf(int device) {
  const auto ordinal = OrdinalOf(device);
  if (!ordinal) throw Error("device ", device, " is not in this process");
  return GpuOfOrdinal(*ordinal);
}

std::string BusOf(int gpu) {
  char bus[32];
  Check(cudaDeviceGetPCIBusId(bus, sizeof(bus), gpu), "can't query GPU ", gpu);
  return bus;
}

int DevicesOn(int gpu) { return std::count(Gpus().begin(), Gpus().end(), gpu); }

Interconnect Connect(int from, int to) {
  static std::mutex mutex;
  static std::map<std::pair<int, int>, Interconnect> verified;
  std::lock_guard lock(mutex);
  if (auto it = verified.find({from, to}); it != verified.end()) return it->second;
  if (from != to) EnableAccess(from, to);
  Verify(from, to);
  return verified[{from, to}] = InterconnectBetween(from, to);
}

Interconnect InterconnectTo(int from, const std::string& bus) {
  int to = 0;
  if (cudaDeviceGetByPCIBusId(&to, bus.c_str()) == cudaSuccess)
    return InterconnectBetween(from, to);
  cudaGetLastError();
  return Interconnect::kHidden;
}

void WritePattern(int gpu, std::byte* target) {
  OnGpu(gpu, [&] {
    StorePattern<<<1, kPatternWords, 0, cudaStreamPerThread>>>(reinterpret_cast<uint32_t*>(target));
    Check(cudaGetLastError(), "can't run a kernel on GPU ", gpu);
    Check(cudaStreamSynchronize(cudaStreamPerThread), "GPU ", gpu, " can't write to its peer");
  });
}

bool HoldsPattern(int gpu, const std::byte* memory) {
  std::vector<uint32_t> words(kPatternWords);
  OnGpu(gpu, [&] {
    Check(cudaMemcpy(words.data(), memory, kPatternBytes, cudaMemcpyDeviceToHost),
          "can't read GPU ", gpu);
  });
  for (int i = 0; i < kPatternWords; ++i) {
    if (words[i] != Pattern(i)) return false;
  }
  return true;
}

}  // namespace jaxreduce::gpu
