// The transport for GPUs without peer access. Every rank's traffic crosses its own link to the
// host's memory. The kernels only load and store there, because many GPUs have no atomics on it.
#include "gpu/transport/probe.h"
#include "gpu/transport/transport.h"
#include "platform/host_memory.h"
#include "platform/launch.h"

namespace jaxreduce::gpu {
namespace {

class Host : public Transport {
 public:
  std::string_view name() const override { return "host"; }
  bool in_gpu_memory() const override { return false; }

  void Connect(int from, int) const override {
    ThrowIfProbeHangs();
    LoadKernelTable(from);
  }

  Memory AllocateWorkspace(int64_t bytes) const override { return AllocateHostMemory(bytes); }

  WorkspaceHandle Export(std::byte* workspace) const override { return Pack(HandleOf(workspace)); }

  std::byte* Import(const WorkspaceHandle& handle) const override {
    return AttachHostMemory(Unpack<HostHandle>(handle));
  }

  void Unmap(std::byte* imported) const override { DetachHostMemory(imported); }
};

}  // namespace

// Never destroyed, because communicators are closed during the exit.
const Transport& HostTransport() {
  static const Host* const transport = new Host;
  return *transport;
}

}  // namespace jaxreduce::gpu
