// All of a process's device memory is one sparse file in RAM, which other processes open through
// /proc. It has no name, so nothing is left behind after a crash.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <optional>

#include "core/partition.h"
#include "driver.h"
#include "emulator/driver.h"
#include "errors.h"
#include "gpu.h"
#include "variables.h"

using namespace emulator;
using jaxreduce::RoundUp;

namespace {

constexpr size_t kPage = 4096;
constexpr int kGarbage = 0x5a;  // a large number in every format, and no NaN

// A part of some process's file. This is what a handle holds.
struct Extent {
  pid_t process;
  int file;
  off_t offset;
  size_t bytes;

  size_t whole_pages() const { return RoundUp(bytes, kPage); }
  size_t aligned_bytes() const { return RoundUp(bytes, kAlignment); }
  size_t padding() const { return whole_pages() - aligned_bytes(); }
};

enum class Kind { kDevice, kHost, kImported };

struct Mapping {
  Kind kind;
  Extent extent;
  Gpu* gpu;
};

std::mutex mutex;
auto& mappings = *new std::map<void*, Mapping>;
auto& registered = *new std::map<void*, size_t>;

Extent Reserve(size_t bytes) {
  static const int file = memfd_create("emulated device memory", MFD_CLOEXEC);
  static off_t end = 0;
  std::lock_guard lock(mutex);
  const Extent extent{getpid(), file, end, bytes};
  end += extent.whole_pages();
  if (ftruncate(file, end) != 0) Abort("can't grow the device memory: ", std::strerror(errno));
  return extent;
}

// The memory ends where a forbidden page begins, so running over its end is a crash.
void* Map(Kind kind, const Extent& extent, int file) {
  const size_t bytes = extent.whole_pages();
  void* pages = mmap(nullptr, bytes + kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED ||
      mmap(pages, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED | MAP_POPULATE, file,
           extent.offset) == MAP_FAILED) {
    Abort("can't map ", bytes, " bytes: ", std::strerror(errno));
  }
  void* memory = static_cast<std::byte*>(pages) + extent.padding();
  std::lock_guard lock(mutex);
  mappings[memory] = {kind, extent, &Gpu::Current()};
  return memory;
}

void* Allocate(Kind kind, size_t bytes) {
  if (bytes == 0) return nullptr;
  BlockDriver();
  const Extent extent = Reserve(bytes);
  return std::memset(Map(kind, extent, extent.file), kGarbage, extent.aligned_bytes());
}

// The forbidden page begins only at the next aligned address.
void CheckEnd(const void* memory, const Extent& extent) {
  const char* first = static_cast<const char*>(memory);
  if (std::any_of(first + extent.bytes, first + extent.aligned_bytes(),
                  [](char byte) { return byte != kGarbage; })) {
    Abort("a kernel wrote past the end of ", extent.bytes, " bytes");
  }
}

std::optional<Mapping> Find(Kind kind, void* memory) {
  std::lock_guard lock(mutex);
  const auto it = mappings.find(memory);
  if (it == mappings.end() || it->second.kind != kind) return std::nullopt;
  return it->second;
}

// As in CUDA, this waits for the GPU's kernels.
cudaError_t Release(Kind kind, void* memory) {
  if (memory == nullptr) return cudaSuccess;
  const std::optional<Mapping> mapping = Find(kind, memory);
  if (!mapping) return Report(cudaErrorInvalidValue);
  const Extent& extent = mapping->extent;
  if (mapping->gpu != &Gpu::Current()) Abort("a free would make a context on another GPU");
  BlockDriver();
  mapping->gpu->backlog.Drain();
  CheckEnd(memory, extent);
  std::lock_guard lock(mutex);
  mappings.erase(memory);
  munmap(static_cast<std::byte*>(memory) - extent.padding(), extent.whole_pages() + kPage);
  if (kind != Kind::kImported) {
    fallocate(extent.file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, extent.offset,
              extent.whole_pages());
  }
  if (kind == Kind::kDevice) mapping->gpu->allocated_bytes -= extent.bytes;
  return cudaSuccess;
}

}  // namespace

bool emulator::IsPinnedHost(const void* address) {
  return Find(Kind::kHost, const_cast<void*>(address)).has_value();
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  std::atomic<size_t>& allocated = Gpu::Current().allocated_bytes;
  for (size_t before = allocated; bytes <= kGpuBytes - before;) {
    if (!allocated.compare_exchange_weak(before, before + bytes)) continue;
    *memory = Allocate(Kind::kDevice, bytes);
    return cudaSuccess;
  }
  return Report(cudaErrorMemoryAllocation);
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  *memory = Allocate(Kind::kHost, bytes);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* memory, size_t bytes, unsigned) {
  BlockDriver();
  std::lock_guard lock(mutex);
  size_t total = bytes;
  for (const auto& [_, size] : registered) total += size;
  if (total > kPinnableBytes) return Report(cudaErrorMemoryAllocation);
  return Report(registered.emplace(memory, bytes).second ? cudaSuccess : cudaErrorInvalidValue);
}

cudaError_t cudaHostUnregister(void* memory) {
  BlockDriver();
  std::lock_guard lock(mutex);
  return Report(registered.erase(memory) ? cudaSuccess : cudaErrorInvalidValue);
}

cudaError_t cudaFree(void* memory) { return Release(Kind::kDevice, memory); }
cudaError_t cudaFreeHost(void* memory) { return Release(Kind::kHost, memory); }
cudaError_t cudaIpcCloseMemHandle(void* memory) { return Release(Kind::kImported, memory); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = kGpuBytes - Gpu::Current().allocated_bytes;
  *total = kGpuBytes;
  return cudaSuccess;
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* memory) {
  const std::optional<Mapping> mapping = Find(Kind::kDevice, memory);
  if (!mapping) return Report(cudaErrorInvalidValue);
  *handle = {};
  std::memcpy(handle->reserved, &mapping->extent, sizeof(Extent));
  return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void** memory, cudaIpcMemHandle_t handle, unsigned) {
  Extent extent;
  std::memcpy(&extent, handle.reserved, sizeof(Extent));
  if (extent.process == getpid()) return Report(cudaErrorDeviceUninitialized);
  const std::string path = jaxreduce::Concat("/proc/", extent.process, "/fd/", extent.file);
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0) return Report(cudaErrorInvalidValue);
  BlockDriver();
  Gpu::Current().has_imports = true;
  *memory = Map(Kind::kImported, extent, file);
  close(file);
  return cudaSuccess;
}
