#include "gpu/transport/topology.h"

#include "platform/error.h"

namespace jaxreduce::gpu {

int GpuOf(int device) {
  const auto ordinal = OrdinalOf(device);
  if (!ordinal) throw Error("device ", device, " is not in this process");
  return GpuOfOrdinal(*ordinal);
}

// NVLink carries atomics and PCIe does not, which tells them apart without NVML.
bool IsFasterThanPcie(int from, int to) { return from == to || HasPeerAtomics(from, to); }

const char* InterconnectBetween(int from, int to) {
  if (from == to) return "same GPU";
  if (!CanAccessPeer(from, to)) return "no peer access";
  return IsFasterThanPcie(from, to) ? "nvlink" : "pcie";
}

}  // namespace jaxreduce::gpu
