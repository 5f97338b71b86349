// The kernel table, and launches.
//
// The driver loads a kernel on first use, and waits for the GPU's running kernels to do so. If one
// of those is waiting for a peer's launch, the ranks deadlock. Every kernel must therefore be
// loaded before the first collective runs. To guarantee that, launches go through a kKernel, and
// naming a kKernel anywhere in the source adds it to the table that LoadKernelTable reads.
#pragma once

#include <cstdint>

#include "platform/arch.h"
#include "platform/error.h"
#include "platform/runtime.h"

namespace jaxreduce::gpu {

// What a load or a launch throws if this build has no code that the GPU and its driver can run.
struct UnsupportedGpu : Error {
  using Error::Error;
};

struct KernelNeeds {
  int shared_bytes = 0;  // of dynamic shared memory
  bool sm90 = false;     // the kernel has no code for other GPUs
  // An SM divides its memory into shared memory and cache only while it is idle. Kernels that are
  // to run on it together all ask for the most shared memory.
  bool has_company = false;
};

struct LaunchShape {
  int grid;
  dim3 block;
  bool in_pairs = false;         // clusters of two blocks; sm_90 and later
  bool beside_previous = false;  // starts when the previous kernel allows it; sm_90 and later
};

// An entry of the table.
class AnyKernel {
 public:
  AnyKernel(const AnyKernel&) = delete;
  void Load(int gpu) const;

 protected:
  AnyKernel(const void* function, KernelNeeds needs);
  cudaLaunchConfig_t Configure(LaunchShape shape, Stream stream,
                               cudaLaunchAttribute (&attributes)[2]) const;
  static void CheckLaunch(cudaError_t status);

 private:
  const void* function_;
  KernelNeeds needs_;
};

template <class Params>
class Kernel : public AnyKernel {
 public:
  Kernel(void (*function)(Params), KernelNeeds needs)
      : AnyKernel(reinterpret_cast<const void*>(function), needs), function_(function) {}

  void Enqueue(const Params& params, Stream stream, LaunchShape shape) const {
    cudaLaunchAttribute attributes[2] = {};
    const cudaLaunchConfig_t config = Configure(shape, stream, attributes);
    CheckLaunch(cudaLaunchKernelEx(&config, function_, params));
  }

 private:
  void (*function_)(Params);
};

// A block has 99 KiB of shared memory on sm_86, sm_89 and sm_120. Up to 48 KiB of it may be static.
inline constexpr int kPortableSharedBytes = (99 - 48) << 10;

// The table's entry for a kernel function that takes one argument.
template <auto kFunction, int kSharedBytes = 0, bool kSm90 = false, bool kHasCompany = false>
  requires(kSm90 || kSharedBytes <= kPortableSharedBytes)
inline const Kernel kKernel(kFunction, KernelNeeds{kSharedBytes, kSm90, kHasCompany});

// Loads every kernel that this GPU can run. Only the first call for a GPU does any work.
void LoadKernelTable(int gpu);

template <class... Values>
void RequireAligned(const Values*... buffers) {
  for (const void* buffer : {static_cast<const void*>(buffers)...}) {
    if (reinterpret_cast<uintptr_t>(buffer) % kVectorBytes != 0) {
      throw Error("the buffer at ", buffer, " is not aligned to ", kVectorBytes, " bytes");
    }
  }
}

}  // namespace jaxreduce::gpu
