// What the GPU handlers share: their state, and the steps around a launch.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "ffi/common/call_site.h"
#include "gpu/collectives/control.h"
#include "gpu/comm/host_barrier.h"
#include "gpu/comm/registry.h"
#include "platform/runtime.h"
#include "platform/trace.h"

namespace jaxreduce::gpu {

// It allocates and loads everything that its calls need, so that they do neither while they run.
struct GpuCallSite : CallSite {
  explicit GpuCallSite(const ffi::Dictionary& attributes) : CallSite(attributes) {
    // Programs that version 0.1 stored do not name their transport.
    const std::string transport(attributes.contains("transport")
                                    ? Attribute<std::string_view>(attributes, "transport")
                                    : PeerTransport().name());
    for (const Devices& members : groups) {
      communicators.push_back(OpenCommunicator({transport, members}));
      PrepareGpus(*communicators.back());
    }
    for (const auto& [ordinal, info] : ranks) {
      for (const auto& [other, theirs] : ranks) {
        if (other != ordinal && GpuOfOrdinal(other) == GpuOfOrdinal(ordinal)) {
          colocated[ordinal].push_back(groups[theirs.group][theirs.rank]);
          with_colocated_ranks.insert(info.group);
        }
      }
    }
  }

  DeviceComm DeviceCommOf(const Communicator& comm, int rank) const {
    return comm.DeviceCommOf(rank, comm.shared() ? fingerprint : serial, timeout);
  }

  Devices ColocatedWith(int ordinal) const {
    const auto it = colocated.find(ordinal);
    return it == colocated.end() ? Devices{} : it->second;
  }

  static inline ffi::TypeId id = {};

  std::vector<std::shared_ptr<Communicator>> communicators;  // one for each of `groups`
  std::map<int, Devices> colocated;    // by ordinal: the program's other devices on the same GPU
  std::set<int> with_colocated_ranks;  // the groups in which any rank has those
};

// Calls launch(shape, device_comm). Ranks that share a GPU also share its lazily loaded libraries.
// Outside a graph they therefore launch together, while none of them can be loading one.
template <class LaunchKernel>
ffi::Error LaunchOnRank(const GpuCallSite& site, ffi::RunId run, int device, Stream stream,
                        LaunchKernel launch) {
  return Guard([&] {
    const auto [index, rank] = site.Find(device);
    Communicator& comm = *site.communicators[index];
    comm.ThrowIfFailed();
    const Devices colocated = site.ColocatedWith(device);
    const bool together = site.with_colocated_ranks.contains(index) && !IsCapturing(stream);
    if (together) HostBarrier({run.run_id, site.serial, 0}, comm, rank, colocated, site.timeout);
    try {
      launch(comm.shape(), site.DeviceCommOf(comm, rank));
    } catch (const Error&) {
      comm.Fail(rank, {Cause::kNoLaunch, static_cast<uint16_t>(rank)});  // its peers would wait
      throw;
    }
    if (together) HostBarrier({run.run_id, site.serial, 1}, comm, rank, colocated, site.timeout);
  });
}

inline auto BindStream() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::State<GpuCallSite>>()
      .Ctx<ffi::RunId>()
      .Ctx<ffi::DeviceOrdinal>()
      .Attrs()
      .Ctx<ffi::PlatformStream<Stream>>();
}

inline constexpr ffi::Traits kInGraphs = ffi::Traits::kCmdBufferCompatible;

}  // namespace jaxreduce::gpu
