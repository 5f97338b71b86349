#include "ffi/gpu/communicators.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "gpu/comm/host_barrier.h"
#include "gpu/comm/lending.h"
#include "gpu/comm/load_lock.h"
#include "gpu/comm/registry.h"
#include "gpu/comm/warm_up.h"
#include "platform/launch.h"
#include "runtime/settings.h"

namespace jaxreduce::gpu {
namespace {

namespace nb = nanobind;
using Key = const CommunicatorKey&;

using Triple = std::tuple<int, int, int>;  // a Colocation

Colocation FromPython(Triple triple) { return std::make_from_tuple<Colocation>(triple); }

auto DescribeGpu(int device) {
  const int gpu = GpuOf(device);
  std::map<std::string, bool> peer_access;
  for (int peer = 0; peer < GpuCount(); ++peer) {
    peer_access[BusOf(peer)] = peer == gpu || CanAccessPeer(gpu, peer);
  }
  const auto [ranks, sms, blocks] = ColocationOf({gpu});
  return std::tuple(ModelOf(gpu), BusOf(gpu), Triple(ranks, sms, blocks), peer_access,
                    HasMulticast(gpu));
}

auto LowLatencyGrid(int ranks, Triple colocation) {
  const CommShape shape = CommShape::Of(ranks, FromPython(colocation), WorkspaceBytes());
  return std::pair(shape.layout.low_latency_blocks, LowLatencyThreads(ranks));
}

// Python puts the keys in sets, so their devices are tuples.
nb::list Communicators() {
  const std::vector<CommunicatorState> states = [] {
    const nb::gil_scoped_release unlocked;
    return ListCommunicators();
  }();
  nb::list result;
  for (const auto& [key, in_use, bytes] : states) {
    const nb::tuple devices(nb::cast(key.second));
    result.append(nb::make_tuple(nb::make_tuple(key.first, devices), in_use, bytes));
  }
  return result;
}

}  // namespace

void ExportCommunicators(nb::module_& module) {
  module.def("communicators", Communicators);
  module.def("workspace_bytes", WorkspaceBytes);
  module.def("host_barriers", HostBarrierCount);
  module.def("keep_cold", WarmUp::KeepCold);
  module.def("low_latency_grid", LowLatencyGrid);
  module.def("allows_direct", AllowsDirect);
  module.def("direct_launches", DirectLaunches);

  // Each of these may wait for a GPU.
  auto def = [&](const char* name, auto function) {
    module.def(name, function, nb::call_guard<nb::gil_scoped_release>());
  };
  def("begin_loading", BeginLoading);
  def("end_loading", EndLoading);
  def("describe_gpu", DescribeGpu);
  def("load_kernels", [](int device) { LoadKernelTable(GpuOf(device)); });
  def("forbid_peer_access", [](int from, int to, const std::string& reason) {
    ForbidPeerAccess(GpuOf(from), GpuOf(to), reason);
  });
  def("connect", [](const std::string& name, int from, int to) {
    TransportOf(name).Connect(GpuOf(from), GpuOf(to));
  });
  def("open_communicator", [](Key key) { OpenCommunicator(key); });
  def("add_shared_communicator",
      [](Key key, Triple colocation) { AddSharedCommunicator(key, FromPython(colocation)); });
  def("export_workspace", [](Key key, int rank) { return OpenCommunicator(key)->Export(rank); });
  def("import_workspace", [](Key key, int rank, const WorkspaceHandle& handle) {
    OpenCommunicator(key)->Import(rank, handle);
  });
  def("verify_imports", [](Key key) { OpenCommunicator(key)->VerifyImports(); });
  def("close_communicator", [](Key key) { OpenCommunicator(key)->Close(); });
  def("drop_communicator", DropCommunicator);
}

}  // namespace jaxreduce::gpu
