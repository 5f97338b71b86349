// The driver's process-wide lock.
#pragma once

#include <cuda_runtime.h>

#include <mutex>

namespace emulator {

// Holds the lock if EMULATOR_DRIVER_LOCK is set. A launch needs it.
std::unique_lock<std::mutex> LockDriver();

// Takes the lock, and keeps it until the work on all GPUs has finished.
void BlockDriver();

// Loads a kernel on the current GPU, unless it is loaded.
cudaError_t LoadKernel(const void* kernel);

}  // namespace emulator
