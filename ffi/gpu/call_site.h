// What the GPU handlers share: their site, and how a rank gets from XLA's call to its launch.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "ffi/common/decode.h"
#include "gpu/collectives/launch.h"
#include "gpu/comm/host_barrier.h"
#include "gpu/comm/registry.h"
#include "gpu/fused/collective_matmul.h"

namespace jaxreduce::gpu {

// Allocates and loads all that its calls need, so that running them never has to.
struct GpuCallSite : CallSite {
  GpuCallSite(ffi::Span<const int32_t> devices, ffi::Span<const int32_t> group_sizes,
              uint32_t fingerprint)
      : CallSite(devices, group_sizes, fingerprint) {
    for (const Devices& members : groups) {
      opened.push_back(OpenCommunicator(members));
      LoadKernels(*opened.back());
    }
    for (const auto& [ordinal, info] : ranks) {
      PrepareMatmuls(GpuOfOrdinal(ordinal));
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

  std::vector<std::shared_ptr<Communicator>> opened;
  std::map<int, Devices> colocated;
  std::set<int> with_colocated_ranks;  // the groups in which any rank has a neighbour
};

// Calls launch(group, endpoint). Ranks that share a GPU also share its lazily loaded libraries,
// so outside a graph they launch together, while none of them can be loading one.
template <class LaunchKernel>
ffi::Error Run(const GpuCallSite& site, ffi::RunId run, int device, cudaStream_t stream,
               LaunchKernel launch) {
  return Guard([&] {
    const auto [index, rank] = site.Find(device);
    Communicator& comm = *site.opened[index];
    comm.ThrowIfFailed();
    cudaStreamCaptureStatus capture;
    Check(cudaStreamIsCapturing(stream, &capture), "can't query XLA's stream");
    const Devices colocated = site.ColocatedWith(device);
    const bool together =
        capture == cudaStreamCaptureStatusNone && site.with_colocated_ranks.contains(index);
    if (together) HostBarrier({run.run_id, site.serial, 0}, comm, rank, colocated, site.timeout);
    try {
      launch(comm, site.DeviceCommOf(comm, rank));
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
      .Ctx<ffi::PlatformStream<cudaStream_t>>();
}

inline constexpr ffi::Traits kInGraphs = ffi::Traits::kCmdBufferCompatible;

}  // namespace jaxreduce::gpu
