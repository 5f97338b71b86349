#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "platform/error.h"

namespace emulator {

// Set once a kernel has trapped. As in CUDA, nothing runs after that.
inline std::atomic<bool> trapped = false;

inline cudaError_t KernelStatus() { return trapped ? cudaErrorLaunchFailure : cudaSuccess; }

// Returns `error`, and keeps it for cudaGetLastError.
cudaError_t Report(cudaError_t error);

// For a mistake after which a GPU would hang, or do something undefined.
template <class... Parts>
[[noreturn]] void Abort(const Parts&... parts) {
  std::fprintf(stderr, "emulator: %s\n", jaxreduce::Concat(parts...).c_str());
  std::abort();
}

}  // namespace emulator
