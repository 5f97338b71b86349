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

#include "gpu/collectives/launch.h"
#include "gpu/comm/host_barrier.h"
#include "gpu/comm/load_lock.h"
#include "gpu/comm/registry.h"
#include "gpu/comm/warm_up.h"
#include "gpu/exchanges/plan.h"
#include "gpu/transport/topology.h"
#include "platform/launch.h"
#include "runtime/settings.h"

namespace jaxreduce::gpu {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using Key = const CommunicatorKey&;

auto DescribeGpu(int device) {
  const int gpu = GpuOf(device);
  std::map<std::string, std::string> interconnects;
  for (int peer = 0; peer < GpuCount(); ++peer) {
    interconnects[BusOf(peer)] = InterconnectBetween(gpu, peer);
  }
  return std::tuple(BusOf(gpu), SmCount(gpu), DevicesOn(gpu), interconnects);
}

Operation OperationNamed(const std::string& target) {
  for (Operation operation : kOperations) {
    if (target == TraitsOf(operation).target) return operation;
  }
  throw Error("there is no collective ", target);
}

// The plan depends on the bytes, and not on the dtype.
const char* DefaultAlgorithm(const std::string& target, int64_t bytes, int64_t norm_rows,
                             bool in_place, const std::string& transport, int ranks,
                             int ranks_per_gpu, int sms, bool one_context, bool prefers_direct) {
  const Link link = LinkOf(FindTransport(transport), one_context);
  CommShape shape =
      CommShape::Of(std::vector(ranks, GpuShare{ranks_per_gpu, sms}), WorkspaceBytes(), link);
  shape.direct_gpus[0] = shape.has_fast_reads = prefers_direct;
  const bool permutes = target == "jaxreduce_collective_permute";
  if (permutes || target == "jaxreduce_all_to_all") {
    const int64_t chunk = RoundUp(permutes ? bytes : bytes / ranks, kVectorBytes);
    const DenseExchange call{{}, chunk, permutes ? 1 : ranks - 1};
    return PlanLowLatency(call, shape) || !prefers_direct ? "two_shot" : "direct";
  }
  Collective c{.dtype = Dtype::kFloat32,
               .count = 0,
               .operation = OperationNamed(target),
               .in_place = in_place};
  const int chunks = c.traits().is_chunked() ? ranks : 1;
  const int64_t vectors = RoundUp(CeilDiv(bytes, kVectorBytes), chunks);
  c.count = vectors * kVectorBytes / SizeOf(c.dtype);
  const auto fused =
      norm_rows ? MakeFusedPlan(c, norm_rows, vectors / norm_rows, shape) : std::nullopt;
  const Algorithm algorithm = fused ? fused->algorithm : MakePlan(c, shape).algorithm;
  switch (algorithm) {
    case Algorithm::kOneShot:
      return "one_shot";
    case Algorithm::kTwoShot:
      return "two_shot";
    case Algorithm::kDirect:
      return "direct";
    case Algorithm::kPairwise:
      return "pairwise";
    case Algorithm::kAuto:
      break;
  }
  ThrowUnsupported("algorithm", algorithm);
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
  module.def("default_algorithm", DefaultAlgorithm, "target"_a, "bytes"_a, "norm_rows"_a,
             "in_place"_a, "transport"_a, "ranks"_a, "ranks_per_gpu"_a, "sms"_a, "one_context"_a,
             "prefers_direct"_a);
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
  def("connect", [](const std::string& transport, int from, int to) {
    FindTransport(transport).Connect(GpuOf(from), GpuOf(to));
  });
  def("open_communicator", [](Key key) { OpenCommunicator(key); });
  def("add_shared_communicator", [](Key key, int ranks_per_gpu, int sms) {
    AddSharedCommunicator(key, {ranks_per_gpu, sms});
  });
  def("export_workspace", [](Key key, int rank) { return OpenCommunicator(key)->Export(rank); });
  def("import_workspace", [](Key key, int rank, const WorkspaceHandle& handle) {
    OpenCommunicator(key)->Import(rank, handle);
  });
  def("verify_imports", [](Key key) { OpenCommunicator(key)->VerifyImports(); });
  def("close_communicator", [](Key key) { OpenCommunicator(key)->Close(); });
  def("drop_communicator", DropCommunicator);
}

}  // namespace jaxreduce::gpu
