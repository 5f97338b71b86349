// The transport for GPUs with peer access. Processes share workspaces by IPC.
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "gpu/transport/probe.h"
#include "gpu/transport/transport.h"
#include "platform/launch.h"
#include "platform/runtime.h"

namespace jaxreduce::gpu {
namespace {

class Peer : public Transport {
 public:
  std::string_view name() const override { return "peer"; }
  bool in_gpu_memory() const override { return true; }

  void Connect(int from, int to) const override {
    std::lock_guard lock(mutex_);
    ThrowIfProbeHangs();
    if (verified_.contains({from, to})) return;
    if (const auto it = forbidden_.find({from, to}); it != forbidden_.end())
      throw Error(it->second);
    LoadKernelTable(from);
    if (from != to) {
      if (!CanAccessPeer(from, to)) throw Error("GPU ", from, " has no peer access to GPU ", to);
      EnablePeerAccess(from, to);
    }
    // Never freed: freeing waits for running kernels, and blocks the launches that they wait for.
    std::byte* target;
    OnGpu(to, [&] {
      target = Allocate(kPatternBytes, Placement::kDevice, "a test of peer access").release();
    });
    WritePattern(from, target);
    if (!HoldsPattern(to, target)) throw Error("writes from GPU ", from, " don't reach GPU ", to);
    verified_.insert({from, to});
  }

  void Forbid(int from, int to, const std::string& reason) {
    std::lock_guard lock(mutex_);
    forbidden_[{from, to}] = reason;
  }

  Memory AllocateWorkspace(int64_t bytes) const override {
    return Allocate(bytes, Placement::kDevice,
                    "a workspace (lower JAXREDUCE_WORKSPACE_BYTES, or leave more room with "
                    "XLA_PYTHON_CLIENT_MEM_FRACTION)");
  }

  WorkspaceHandle Export(std::byte* workspace) const override {
    return Pack(ExportMemory(workspace));
  }

  std::byte* Import(const WorkspaceHandle& handle) const override {
    return ImportMemory(Unpack<IpcHandle>(handle));
  }

  void Unmap(std::byte* imported) const override { UnmapMemory(imported); }

 private:
  mutable std::mutex mutex_;
  mutable std::set<std::pair<int, int>> verified_;
  std::map<std::pair<int, int>, std::string> forbidden_;
};

// Never destroyed, because communicators are closed during the exit.
Peer& ThePeerTransport() {
  static Peer* const transport = new Peer;
  return *transport;
}

}  // namespace

const Transport& PeerTransport() { return ThePeerTransport(); }

void ForbidPeerAccess(int from, int to, const std::string& reason) {
  ThePeerTransport().Forbid(from, to, reason);
}

}  // namespace jaxreduce::gpu
