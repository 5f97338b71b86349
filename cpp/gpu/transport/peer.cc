// The transport for GPUs with peer access. Processes share workspaces by IPC.
#include <algorithm>
#include <mutex>
#include <set>
#include <utility>

#include "gpu/transport/probe.h"
#include "gpu/transport/transport.h"
#include "platform/runtime.h"

namespace jaxreduce::gpu {
namespace {

class Peer : public Transport {
 public:
  std::string_view name() const override { return "peer"; }
  bool in_gpu_memory() const override { return true; }

  void Connect(int from, int to) const override {
    std::lock_guard lock(mutex_);
    if (verified_.contains({from, to})) return;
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

  Memory AllocateWorkspace(int64_t bytes) const override {
    return Allocate(bytes, Placement::kDevice,
                    "a workspace (lower JAXREDUCE_WORKSPACE_BYTES, or leave more room with "
                    "XLA_PYTHON_CLIENT_MEM_FRACTION)");
  }

  WorkspaceHandle Export(std::byte* workspace) const override {
    const IpcHandle handle = ExportMemory(workspace);
    return {handle.begin(), handle.end()};
  }

  std::byte* Import(const WorkspaceHandle& handle) const override {
    IpcHandle ipc;
    if (handle.size() != ipc.size()) throw Error("an IPC handle has ", handle.size(), " bytes");
    std::ranges::copy(handle, ipc.begin());
    return ImportMemory(ipc);
  }

  void Unmap(std::byte* imported) const override { UnmapMemory(imported); }

 private:
  mutable std::mutex mutex_;
  mutable std::set<std::pair<int, int>> verified_;
};

}  // namespace

// Never destroyed, because communicators are closed during the exit.
const Transport& PeerTransport() {
  static const Transport* const transport = new Peer;
  return *transport;
}

}  // namespace jaxreduce::gpu
