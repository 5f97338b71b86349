#include "gpu.h"

#include <unistd.h>

#include <cstdio>
#include <thread>

#include "errors.h"
#include "variables.h"

namespace emulator {
namespace {

thread_local int current = 0;

cudaError_t Validate(int gpu) {
  return Report(0 <= gpu && gpu < kGpus ? cudaSuccess : cudaErrorInvalidDevice);
}

}  // namespace

Gpu& Gpu::Current() { return All()[current]; }

std::span<Gpu> Gpu::All() {
  static Gpu* const gpus = new Gpu[kGpus];  // never destroyed: their SMs run until the exit
  return {gpus, gpus + kGpus};
}

bool Gpu::MarkLoaded(const void* kernel) {
  std::lock_guard lock(mutex_);
  return loaded_.insert(kernel).second;
}

void Gpu::Run(const Kernel& kernel) {
  while (kPeerAccessHangs && (peers != 0 || has_imports)) pause();
  std::call_once(started_, [&] {
    for (int sm = 0; sm < kSms; ++sm) std::thread(&Gpu::Serve, this, sm + 1).detach();
  });
  Backlog unfinished;
  unfinished.Add(Volume(kernel.grid));
  for (unsigned i = 0; i < Volume(kernel.grid); ++i) blocks_.Push({&kernel, i, &unfinished});
  unfinished.Drain();
}

void Gpu::Serve(unsigned seed) {
  for (Sm sm(seed);;) {
    const Block block = blocks_.Pop();
    if (!trapped) sm.RunBlock(*block.kernel, block.number);
    block.unfinished->Add(-1);
  }
}

}  // namespace emulator

using namespace emulator;

// The driver's functions that cpp/platform/runtime.cc looks up.
extern "C" int cuDeviceGetAttribute(int* value, int, int gpu) {
  *value = 0;
  return Validate(gpu);
}

extern "C" int cuDeviceGetName(char* name, int length, int gpu) {
  std::snprintf(name, length, "Emulated GPU");
  return Validate(gpu);
}

extern "C" int cuDeviceGetCount(int* count) {
  *count = kGpus * kDevicesPerGpu;
  return 0;
}

extern "C" int cuDeviceGet(int* gpu, int ordinal) {
  *gpu = ordinal / kDevicesPerGpu;
  return Validate(*gpu);
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kGpus;
  return Report(kDriverVersion < CUDART_VERSION ? cudaErrorInsufficientDriver : cudaSuccess);
}

cudaError_t cudaGetDevice(int* gpu) {
  *gpu = current;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int gpu) {
  if (const cudaError_t error = Validate(gpu)) return error;
  current = gpu;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int gpu) {
  if (attribute == cudaDevAttrMultiProcessorCount) *value = kSms;
  if (attribute == cudaDevAttrL2CacheSize) *value = 1 << 20;
  if (attribute == cudaDevAttrHostNumaId) *value = 0;
  if (attribute == cudaDevAttrCanUseHostPointerForRegisteredMem) *value = 1;
  if (attribute == cudaDevAttrComputeCapabilityMajor) *value = kArchitecture / 10;
  if (attribute == cudaDevAttrComputeCapabilityMinor) *value = kArchitecture % 10;
  return Validate(gpu);
}

// The domain is one that the real host does not have in sysfs.
cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int gpu) {
  std::snprintf(id, length, "EEEE:%02X:00.0", (kFirstGpu + gpu) % kHostGpus);
  return Validate(gpu);
}

cudaError_t cudaDeviceCanAccessPeer(int* possible, int from, int to) {
  *possible = kHasPeerAccess && from != to;
  return Validate(from) ? cudaErrorInvalidDevice : Validate(to);
}

cudaError_t cudaDeviceEnablePeerAccess(int to, unsigned) {
  if (!kHasPeerAccess || to == current || Validate(to)) return Report(cudaErrorInvalidDevice);
  const uint64_t bit = uint64_t{1} << to;
  const bool again = Gpu::Current().peers.fetch_or(bit) & bit;
  return Report(again ? cudaErrorPeerAccessAlreadyEnabled : cudaSuccess);
}

cudaError_t cudaDeviceSynchronize() {
  Gpu::Current().backlog.Drain();
  return Report(KernelStatus());
}
