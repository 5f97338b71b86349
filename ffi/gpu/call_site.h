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
struct GpuSite : Site {
  GpuSite(ffi::Span<const int32_t> devices, ffi::Span<const int32_t> group_sizes,
          uint32_t fingerprint)
      : Site(devices, group_sizes, fingerprint) {
    for (const Devices& members : groups) {
      opened.push_back(OpenGroup(members));
      LoadKernels(*opened.back());
    }
    for (const auto& [ordinal, place] : places) {
      PrepareMatmuls(CardOfOrdinal(ordinal));
      for (const auto& [other, theirs] : places) {
        if (other != ordinal && CardOfOrdinal(other) == CardOfOrdinal(ordinal)) {
          neighbours[ordinal].push_back(groups[theirs.group][theirs.rank]);
          crowded.insert(place.group);
        }
      }
    }
  }

  Endpoint EndpointOf(const Group& group, int rank) const {
    return group.EndpointOf(rank, group.shared() ? fingerprint : serial, timeout);
  }

  Devices NeighboursOf(int ordinal) const {
    const auto it = neighbours.find(ordinal);
    return it == neighbours.end() ? Devices{} : it->second;
  }

  static inline ffi::TypeId id = {};

  std::vector<std::shared_ptr<Group>> opened;
  std::map<int, Devices> neighbours;
  std::set<int> crowded;  // the groups in which any rank has a neighbour
};

// Calls launch(group, endpoint). Ranks that share a card also share its lazily loaded libraries,
// so outside a graph they launch together, while none of them can be loading one.
template <class LaunchKernel>
ffi::Error Run(const GpuSite& site, ffi::RunId run, int device, cudaStream_t stream,
               LaunchKernel launch) {
  return Guard([&] {
    const auto [index, rank] = site.Find(device);
    Group& group = *site.opened[index];
    group.ThrowIfFailed();
    cudaStreamCaptureStatus capture;
    Check(cudaStreamIsCapturing(stream, &capture), "can't query XLA's stream");
    const Devices neighbours = site.NeighboursOf(device);
    const bool together = capture == cudaStreamCaptureStatusNone && site.crowded.contains(index);
    if (together) Meet({run.run_id, site.serial, 0}, group, rank, neighbours, site.timeout);
    try {
      launch(group, site.EndpointOf(group, rank));
    } catch (const Error&) {
      group.Fail(rank, {Cause::kNoLaunch, static_cast<uint16_t>(rank)});  // its peers would wait
      throw;
    }
    if (together) Meet({run.run_id, site.serial, 1}, group, rank, neighbours, site.timeout);
  });
}

inline auto BindStream() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::State<GpuSite>>()
      .Ctx<ffi::RunId>()
      .Ctx<ffi::DeviceOrdinal>()
      .Attrs()
      .Ctx<ffi::PlatformStream<cudaStream_t>>();
}

inline constexpr ffi::Traits kInGraphs = ffi::Traits::kCmdBufferCompatible;

}  // namespace jaxreduce::gpu
