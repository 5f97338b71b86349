#include "platform/runtime.h"

#include <dlfcn.h>

#include <algorithm>
#include <future>
#include <vector>

#include "platform/check.h"

namespace jaxreduce::gpu {
namespace {

// XLA finds its devices through these two symbols of the driver, so we call the same two. The CUDA
// runtime bypasses them, and would disagree with XLA where one GPU is presented as several.
const std::vector<int>& GpusByOrdinal() {
  static const std::vector<int> gpus = [] {
    const auto get_count = DriverFunction<int(int*)>("cuDeviceGetCount");
    const auto get_gpu = DriverFunction<int(int*, int)>("cuDeviceGet");
    int count = GpuCount();  // this also starts the driver
    if (get_count(&count) != 0) throw Error("the CUDA driver can't count its devices");
    std::vector<int> found(count);
    for (int ordinal = 0; ordinal < count; ++ordinal) {
      if (get_gpu(&found[ordinal], ordinal) != 0) throw Error("can't find device ", ordinal);
    }
    return found;
  }();
  return gpus;
}

int Attribute(int gpu, cudaDeviceAttr attribute) {
  int value = 0;
  Check(cudaDeviceGetAttribute(&value, attribute, gpu), "can't query GPU ", gpu);
  return value;
}

// A runtime works with every driver for the same major version of CUDA.
[[noreturn]] void ThrowOldDriver() {
  constexpr int kMajor = CUDART_VERSION / 1000;
  int version = 0;
  cudaDriverGetVersion(&version);
  const std::string needed = kMajor == 12   ? "525"
                             : kMajor == 13 ? "580"
                                            : Concat("for CUDA ", kMajor);
  throw Error("the kernels were built with CUDA ", kMajor, " and need the NVIDIA driver ", needed,
              " or later, but this driver is for CUDA ", version / 1000, ".", version % 1000 / 10,
              ". Update the driver, or build jaxreduce with the CUDA that it supports");
}

}  // namespace

void* DriverSymbol(const char* name) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* symbol = driver ? dlsym(driver, name) : nullptr;
  if (symbol == nullptr) throw Error("can't load the CUDA driver: ", dlerror());
  return symbol;
}

int GpuCount() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) ThrowOldDriver();
  Check(status, "can't start CUDA");
  return count;
}

int CurrentGpu() {
  int gpu = 0;
  Check(cudaGetDevice(&gpu), "can't find the current GPU");
  return gpu;
}

int GpuOfOrdinal(int ordinal) {
  const std::vector<int>& gpus = GpusByOrdinal();
  if (ordinal < 0 || ordinal >= std::ssize(gpus)) throw Error("there is no GPU ", ordinal);
  return gpus[ordinal];
}

int DevicesOn(int gpu) { return std::ranges::count(GpusByOrdinal(), gpu); }

std::string ModelOf(int gpu) {
  char name[256] = "";
  DriverFunction<int(char*, int, int)>("cuDeviceGetName")(name, sizeof(name), gpu);
  return name;
}

std::string BusOf(int gpu) {
  char bus[32];
  Check(cudaDeviceGetPCIBusId(bus, sizeof(bus), gpu), "can't query GPU ", gpu);
  return bus;
}

int NumaNodeOf(int gpu) {
  int node = -1;  // a driver for CUDA 12.1 or earlier does not know
  if (cudaDeviceGetAttribute(&node, cudaDevAttrHostNumaId, gpu) != cudaSuccess) cudaGetLastError();
  return node;
}

bool SharesHostAddresses(int gpu) {
  return Attribute(gpu, cudaDevAttrCanUseHostPointerForRegisteredMem);
}

int SmCount(int gpu) { return Attribute(gpu, cudaDevAttrMultiProcessorCount); }

int L2Bytes(int gpu) { return Attribute(gpu, cudaDevAttrL2CacheSize); }

int ArchitectureOf(int gpu) {
  return 10 * Attribute(gpu, cudaDevAttrComputeCapabilityMajor) +
         Attribute(gpu, cudaDevAttrComputeCapabilityMinor);
}

bool IsSm90(int gpu) { return Attribute(gpu, cudaDevAttrComputeCapabilityMajor) == 9; }

bool CanAccessPeer(int from, int to) {
  int possible = 0;
  Check(cudaDeviceCanAccessPeer(&possible, from, to), "can't query peer access");
  return possible;
}

bool HasMulticast(int gpu) {
  constexpr int kMulticastSupported = 132;  // the runtime has no name for it
  int value = 0;
  DriverFunction<int(int*, int, int)>("cuDeviceGetAttribute")(&value, kMulticastSupported, gpu);
  return value;
}

void EnablePeerAccess(int from, int to) {
  cudaError_t status;
  OnGpu(from, [&] { status = cudaDeviceEnablePeerAccess(to, 0); });
  if (status != cudaErrorPeerAccessAlreadyEnabled) {
    Check(status, "can't enable peer access from GPU ", from, " to GPU ", to);
  }
}

void OnGpu(int gpu, const std::function<void()>& work) {
  auto select_and_work = [&] {
    Check(cudaSetDevice(gpu), "can't use GPU ", gpu);
    work();
  };
  std::async(std::launch::async, select_and_work).get();
}

Stream SetupStream() { return cudaStreamPerThread; }

void Synchronize(Stream stream, const std::string& what_failed) {
  Check(cudaStreamSynchronize(stream), what_failed);
}

void SynchronizeGpu() { Check(cudaDeviceSynchronize(), "can't wait for a GPU's kernels"); }

bool IsCapturing(Stream stream) {
  cudaStreamCaptureStatus capture;
  Check(cudaStreamIsCapturing(stream, &capture), "can't query XLA's stream");
  return capture != cudaStreamCaptureStatusNone;
}

}  // namespace jaxreduce::gpu
