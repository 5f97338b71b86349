// What the GPU handlers share: their state, and the steps around a launch.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ffi/common/call_site.h"
#include "gpu/collectives/launch_guard.h"
#include "gpu/comm/registry.h"
#include "gpu/fused/collective_matmul.h"
#include "gpu/gemm/async_input.h"
#include "platform/launch.h"
#include "platform/runtime.h"
#include "platform/trace.h"

namespace jaxreduce::gpu {

// It allocates and loads everything that its calls need, so that they do neither while they run.
struct GpuCallSite : CallSite {
  explicit GpuCallSite(const ffi::Dictionary& attributes)
      : CallSite(attributes), guard(OpenCommunicators(attributes), serial, timeout) {
    if (groups.empty()) PrepareEveryGpu();
  }

  DeviceComm DeviceCommOf(const Communicator& comm, int rank) const {
    return comm.DeviceCommOf(rank, comm.shared() ? fingerprint : serial, timeout);
  }

  static inline ffi::TypeId id = {};

  LaunchGuard guard;  // holds a communicator for each of `groups`
  const SmShares matmul_sms;

 private:
  std::vector<std::shared_ptr<Communicator>> OpenCommunicators(const ffi::Dictionary& attributes) {
    std::vector<std::shared_ptr<Communicator>> opened;
    for (const Devices& members : groups) {
      const std::string name(Attribute<std::string_view>(attributes, "communicator"));
      opened.push_back(OpenCommunicator({name, members}));
    }
    return opened;
  }

  // A call without groups is not told where it will run.
  static void PrepareEveryGpu() {
    for (int ordinal : LocalOrdinals()) {
      const int gpu = GpuOfOrdinal(ordinal);
      try {
        LoadKernelTable(gpu);
        PrepareAsyncInput(gpu);
      } catch (const UnsupportedGpu&) {  // if the call does run there, its launch throws this too
      }
    }
  }
};

// Calls launch(shape, device_comm).
template <class LaunchKernel>
ffi::Error LaunchOnRank(GpuCallSite& site, ffi::RunId run, int device, Stream stream,
                        LaunchKernel launch) {
  return Guard([&] {
    const RankInfo at = site.Find(device);
    const Communicator& comm = site.guard.comm(at.group);
    comm.ThrowIfFailed();
    site.guard.Launch(at.group, at.rank, run.run_id, stream,
                      [&] { launch(comm.shape(), site.DeviceCommOf(comm, at.rank)); });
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
