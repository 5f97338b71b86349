// A transport decides where workspaces are, and lets each rank's kernels write to its peers'.
// The kernels themselves only see addresses, so they run unchanged on any transport.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "platform/error.h"
#include "platform/memory.h"

namespace jaxreduce::gpu {

// Names a workspace to the host's other processes.
using WorkspaceHandle = std::vector<uint8_t>;

// Each method throws an Error with the reason if it fails. Python then falls back to XLA.
class Transport {
 public:
  virtual ~Transport() = default;

  // As planning/transports.py spells it.
  virtual std::string_view name() const = 0;

  // Whether a workspace is in the memory of its rank's GPU. If it is not, every rank may read
  // it, and its rank gets a second one on its GPU for the data that it sends to itself.
  virtual bool in_gpu_memory() const = 0;

  // Lets the kernels of GPU `from` write to the workspaces of GPU `to`. Both are in this process.
  virtual void Connect(int from, int to) const = 0;

  // The rest work on the current GPU. A new workspace is zeroed.
  virtual Memory AllocateWorkspace(int64_t bytes) const = 0;
  virtual WorkspaceHandle Export(std::byte* workspace) const = 0;
  virtual std::byte* Import(const WorkspaceHandle& handle) const = 0;
  virtual void Unmap(std::byte* imported) const = 0;

 protected:
  template <class Handle>
  static WorkspaceHandle Pack(const Handle& handle) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(&handle);
    return {bytes, bytes + sizeof(handle)};
  }

  template <class Handle>
  static Handle Unpack(const WorkspaceHandle& bytes) {
    if (bytes.size() != sizeof(Handle))
      throw Error("a workspace's handle has ", bytes.size(), " bytes");
    Handle handle;
    std::memcpy(&handle, bytes.data(), sizeof(handle));
    return handle;
  }
};

// Workspaces in GPU memory, which peers write to over NVLink or PCIe.
const Transport& PeerTransport();

// From now on, that transport throws `reason` instead of connecting these GPUs.
void ForbidPeerAccess(int from, int to, const std::string& reason);

// Workspaces in host memory, which every GPU reaches over its own link.
const Transport& HostTransport();

inline std::span<const Transport* const> Transports() {
  static const Transport* const transports[] = {&PeerTransport(), &HostTransport()};
  return transports;
}

inline const Transport& FindTransport(std::string_view name) {
  for (const Transport* transport : Transports()) {
    if (transport->name() == name) return *transport;
  }
  throw Error("a native call has the unknown transport '", name, "'");
}

}  // namespace jaxreduce::gpu
