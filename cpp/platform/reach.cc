#include "platform/reach.h"

#include <cuda.h>

#include <iterator>

#include "platform/check.h"
#include "platform/runtime.h"

namespace jaxreduce::gpu {
namespace {

struct Driver {
  decltype(&cuPointerGetAttributes) get_attributes;
  decltype(&cuMemPoolGetAccess) get_pool_access;
  decltype(&cuMemGetAccess) get_mapping_access;
};

const Driver& TheDriver() {
  static const Driver driver{
      DriverFunction<decltype(cuPointerGetAttributes)>("cuPointerGetAttributes"),
      DriverFunction<decltype(cuMemPoolGetAccess)>("cuMemPoolGetAccess"),
      DriverFunction<decltype(cuMemGetAccess)>("cuMemGetAccess")};
  return driver;
}

// All fields are zero for an address that the driver does not know.
struct Allocation {
  uint64_t id = 0;
  unsigned type = 0, is_managed = 0;
  unsigned is_from_malloc = 0;  // the only kind that the first form of IPC can share
  CUmemoryPool pool = nullptr;
};

Allocation AllocationAt(CUdeviceptr address) {
  Allocation found;
  CUpointer_attribute attributes[] = {
      CU_POINTER_ATTRIBUTE_BUFFER_ID, CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
      CU_POINTER_ATTRIBUTE_IS_MANAGED, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
      CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE};
  void* fields[] = {&found.id, &found.type, &found.is_managed, &found.is_from_malloc, &found.pool};
  const CUresult status =
      TheDriver().get_attributes(std::size(attributes), attributes, fields, address);
  return status == CUDA_SUCCESS ? found : Allocation{};
}

bool IsOpenTo(CUmemLocation location, CUmemoryPool pool) {
  // In any other mode, this query would spoil the capture that XLA may have begun on this thread.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  Check(cudaThreadExchangeStreamCaptureMode(&mode), "can't relax XLA's capture");
  CUmemAccess_flags access;
  const CUresult status = TheDriver().get_pool_access(&access, pool, &location);
  Check(cudaThreadExchangeStreamCaptureMode(&mode), "can't restore XLA's capture");
  return status == CUDA_SUCCESS && access == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
}

// Peer access covers only cudaMalloc. A pool or a mapping has its own list of GPUs.
bool IsOpenTo(int gpu, const Allocation& allocation, CUdeviceptr address) {
  CUmemLocation location{};
  location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  location.id = gpu;
  if (allocation.pool) return IsOpenTo(location, allocation.pool);
  if (allocation.is_from_malloc) return true;
  unsigned long long access;
  return TheDriver().get_mapping_access(&access, &location, address) == CUDA_SUCCESS &&
         access == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
}

}  // namespace

bool Reach::Includes(const void* pointer) {
  const auto address = reinterpret_cast<CUdeviceptr>(pointer);
  const Allocation allocation = AllocationAt(address);
  if (allocation.type != CU_MEMORYTYPE_DEVICE || allocation.is_managed) return false;
  if (allocation.id == included_) return true;
  for (size_t gpu = 0; gpu < gpus_.size(); ++gpu) {
    if (gpus_[gpu] && !IsOpenTo(gpu, allocation, address)) return false;
  }
  included_ = allocation.id;
  return true;
}

}  // namespace jaxreduce::gpu
