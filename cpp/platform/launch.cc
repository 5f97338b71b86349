#include "platform/launch.h"

#include <mutex>
#include <set>
#include <vector>

#include "platform/check.h"

namespace jaxreduce::gpu {
namespace {

// Complete once the library has been loaded.
std::vector<const AnyKernel*>& Table() {
  static auto* const table = new std::vector<const AnyKernel*>;
  return *table;
}

void CheckKernel(cudaError_t status, const char* what_failed) {
  const bool no_code =
      status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction;
  if (!no_code && status != cudaErrorUnsupportedPtxVersion) return Check(status, what_failed);
  cudaGetLastError();
  const int gpu = CurrentGpu(), architecture = ArchitectureOf(gpu);
  const std::string what = Concat("GPU ", gpu, " is sm_", architecture);
  if (architecture < 80) throw UnsupportedGpu(what, ", and the kernels need sm_80 or later");
  const std::string rebuild = Concat("jaxreduce with CUDAARCHS=", architecture);
  if (no_code)
    throw UnsupportedGpu(what, ", and this build has no kernels for it. Build ", rebuild);
  throw UnsupportedGpu(
      what, ", and only a driver for CUDA ", CUDART_VERSION / 1000, ".", CUDART_VERSION % 1000 / 10,
      " or later can compile the kernels for it. Update the driver, or build ", rebuild);
}

}  // namespace

AnyKernel::AnyKernel(const void* function, KernelNeeds needs) : function_(function), needs_(needs) {
  Table().push_back(this);
}

void AnyKernel::Load(int gpu) const {
  if (needs_.sm90 && !IsSm90(gpu)) return;
  cudaFuncAttributes attributes;
  CheckKernel(cudaFuncGetAttributes(&attributes, function_), "can't load a kernel");
  if (needs_.has_company) {
    Check(cudaFuncSetAttribute(function_, cudaFuncAttributePreferredSharedMemoryCarveout, 100),
          "can't give a kernel its shared memory");
  }
  if (needs_.shared_bytes == 0) return;
  Check(cudaFuncSetAttribute(function_, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             needs_.shared_bytes),
        "can't give a kernel its shared memory");
}

cudaLaunchConfig_t AnyKernel::Configure(LaunchShape shape, Stream stream,
                                        cudaLaunchAttribute (&attributes)[2]) const {
  unsigned count = 0;
  if (shape.in_pairs) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {2, 1, 1};
  }
  if (shape.beside_previous) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const auto shared_bytes = static_cast<size_t>(needs_.shared_bytes);
  return {dim3(shape.grid), shape.block, shared_bytes, stream, attributes, count};
}

void AnyKernel::CheckLaunch(cudaError_t status) { CheckKernel(status, "can't launch a kernel"); }

void LoadKernelTable(int gpu) {
  static std::mutex mutex;
  static std::set<int> loaded;
  std::lock_guard lock(mutex);
  if (loaded.contains(gpu)) return;
  OnGpu(gpu, [&] {
    for (const AnyKernel* kernel : Table()) kernel->Load(gpu);
  });
  loaded.insert(gpu);
}

}  // namespace jaxreduce::gpu
