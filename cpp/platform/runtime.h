// The physical GPUs and their streams. A `gpu` is the runtime's number for a physical GPU. XLA
// counts devices instead, and several of its devices may be one GPU.
#pragma once

#include <cuda_runtime.h>

#include <functional>
#include <string>

namespace jaxreduce::gpu {

using Stream = cudaStream_t;

void* DriverSymbol(const char* name);

template <class Function>
Function* DriverFunction(const char* name) {
  return reinterpret_cast<Function*>(DriverSymbol(name));
}

// The GPUs that this process can see. If the driver is too old, the error says which one is needed.
int GpuCount();

// The one that the calling thread works on.
int CurrentGpu();

// The GPU behind the device that XLA knows by this ordinal.
int GpuOfOrdinal(int ordinal);

// How many of XLA's devices are this GPU.
int DevicesOn(int gpu);

std::string ModelOf(int gpu);

// Its PCI address, which is the same in every process of the host.
std::string BusOf(int gpu);

int SmCount(int gpu);
int L2Bytes(int gpu);
int ArchitectureOf(int gpu);  // 86 for sm_86
bool IsSm90(int gpu);
int NumaNodeOf(int gpu);  // the host's nearest one, or -1

// Whether its kernels reach registered host memory at the address that the CPU uses.
bool SharesHostAddresses(int gpu);

bool CanAccessPeer(int from, int to);
bool HasMulticast(int gpu);
void EnablePeerAccess(int from, int to);

// Runs `work` with `gpu` as the current GPU. The work gets a thread of its own, because the caller
// may be one of XLA's threads, whose context and capture mode must not change.
void OnGpu(int gpu, const std::function<void()>& work);

// The calling thread's own stream on the current GPU, for set-up work.
Stream SetupStream();

// `what_failed` begins the error's message.
void Synchronize(Stream stream, const std::string& what_failed);

// Waits for all of the current GPU's work.
void SynchronizeGpu();

// Whether the stream's work is being recorded into a graph.
bool IsCapturing(Stream stream);

}  // namespace jaxreduce::gpu
