#include "platform/host_memory.h"

#include <linux/mempolicy.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <random>

#include "platform/check.h"
#include "platform/runtime.h"

namespace jaxreduce::gpu {
namespace {

// A segment begins with its handle, and the memory follows. This is a whole page on every host.
constexpr int64_t kHeaderBytes = 64 << 10;

using Attachment = std::unique_ptr<std::byte, int (*)(const void*)>;

// Null if that fails.
Attachment Attach(int segment) {
  void* address = shmat(segment, nullptr, 0);
  return {address == reinterpret_cast<void*>(-1) ? nullptr : static_cast<std::byte*>(address),
          shmdt};
}

// It is only a preference, and containers often forbid the call, so its result does not matter.
void PreferNode(std::byte* memory, int64_t bytes, int node) {
  if (node < 0 || node >= 64) return;
  const uint64_t nodes[2] = {uint64_t{1} << node};
  syscall(SYS_mbind, memory, bytes, MPOL_PREFERRED, nodes, 8 * sizeof(nodes), 0);
}

std::byte* Pin(Attachment attachment, int64_t bytes) {
  std::byte* memory = attachment.get() + kHeaderBytes;
  Check(cudaHostRegister(memory, bytes, cudaHostRegisterMapped | cudaHostRegisterPortable),
        "can't pin ", bytes,
        " bytes of host memory (lower JAXREDUCE_WORKSPACE_BYTES, or raise the limit on locked "
        "memory)");
  attachment.release();
  return memory;
}

}  // namespace

Memory AllocateHostMemory(int64_t bytes) {
  const int gpu = CurrentGpu();
  if (!SharesHostAddresses(gpu))
    throw Error("GPU ", gpu, " can't use the addresses of host memory");
  const int segment = shmget(IPC_PRIVATE, kHeaderBytes + bytes, IPC_CREAT | 0600);
  Attachment attachment = segment < 0 ? Attachment(nullptr, shmdt) : Attach(segment);
  const int error = errno;
  shmctl(segment, IPC_RMID, nullptr);
  if (!attachment)
    throw Error("can't get ", bytes, " bytes of shared host memory: ", std::strerror(error));
  PreferNode(attachment.get(), kHeaderBytes + bytes, NumaNodeOf(gpu));
  std::random_device random;
  new (attachment.get()) HostHandle{segment, bytes, uint64_t{random()} << 32 | random()};
  return Memory(Pin(std::move(attachment), bytes), [gpu](std::byte* memory) {
    try {
      OnGpu(gpu, [&] { DetachHostMemory(memory); });
    } catch (const Error&) {  // after a trap, every call to the GPU fails
    }
  });
}

HostHandle HandleOf(const std::byte* host_memory) {
  return *reinterpret_cast<const HostHandle*>(host_memory - kHeaderBytes);
}

std::byte* AttachHostMemory(const HostHandle& handle) {
  Attachment attachment = Attach(handle.segment);
  if (!attachment || std::memcmp(attachment.get(), &handle, sizeof(handle)) != 0) {
    throw Error(
        "can't attach another process's host memory. The processes need one user and one IPC "
        "namespace");
  }
  return Pin(std::move(attachment), handle.bytes);
}

void DetachHostMemory(std::byte* attached) {
  SynchronizeGpu();
  Check(cudaHostUnregister(attached), "can't unpin host memory");
  shmdt(attached - kHeaderBytes);
}

}  // namespace jaxreduce::gpu
