// A transport for tests and benchmarks, which users cannot select. It puts the workspaces in pinned
// host memory, so the traffic of ranks that share a GPU crosses PCIe.
#pragma once

#include "gpu/transport/transport.h"

namespace jaxreduce::gpu {

class PinnedHostTransport : public Transport {
 public:
  std::string_view name() const override { return "pinned host"; }
  bool in_gpu_memory() const override { return false; }
  void Connect(int, int) const override {}

  Memory AllocateWorkspace(int64_t bytes) const override {
    return Allocate(bytes, Placement::kPinnedHost, "a workspace");
  }

  WorkspaceHandle Export(std::byte*) const override { Refuse(); }
  std::byte* Import(const WorkspaceHandle&) const override { Refuse(); }
  void Unmap(std::byte*) const override { Refuse(); }

 private:
  [[noreturn]] static void Refuse() { throw Error("pinned host memory serves one process"); }
};

inline const PinnedHostTransport kPinnedHost;

}  // namespace jaxreduce::gpu
