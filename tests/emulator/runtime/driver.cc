#include "emulator/driver.h"

#include <atomic>

#include "driver.h"
#include "errors.h"
#include "gpu.h"
#include "variables.h"

namespace emulator {
namespace {

std::mutex driver_mutex;
std::atomic<int64_t> blocking_calls = 0;

}  // namespace

std::unique_lock<std::mutex> LockDriver() {
  return kDriverLock ? std::unique_lock(driver_mutex) : std::unique_lock<std::mutex>();
}

void BlockDriver() {
  ++blocking_calls;
  if (const auto lock = LockDriver()) {
    for (Gpu& gpu : Gpu::All()) gpu.backlog.Drain();
  }
}

cudaError_t LoadKernel(const void* kernel) {
  if (kArchitecture != 80 && kArchitecture != 90) return Report(cudaErrorNoKernelImageForDevice);
  if (Gpu::Current().MarkLoaded(kernel)) BlockDriver();
  return cudaSuccess;
}

void GrowGraphMemory(int graphs) {
  std::atomic<int>& room = Gpu::Current().room_for_graphs;
  if (graphs <= room) return;
  BlockDriver();
  room = graphs;
}

}  // namespace emulator

void EmulatorLoadModule() { emulator::BlockDriver(); }
int64_t EmulatorBlockingCalls() { return emulator::blocking_calls; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void* kernel) {
  return emulator::LoadKernel(kernel);
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = emulator::kDriverVersion;
  return cudaSuccess;
}
