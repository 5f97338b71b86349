#include "ffi/gpu/communicators.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <string>
#include <tuple>
#include <vector>

#include "gpu/collectives/plan.h"
#include "gpu/comm/registry.h"

namespace jaxreduce::gpu {
namespace {

namespace nb = nanobind;

using Handle = std::array<uint8_t, sizeof(cudaIpcMemHandle_t)>;

std::string Name(Interconnect interconnect) {
  if (interconnect == Interconnect::kSameGpu) return "same GPU";
  if (interconnect == Interconnect::kHidden) return "hidden";
  return interconnect == Interconnect::kNvLink ? "nvlink" : "pcie";
}

}  // namespace

void ExportCommunicators(nb::module_& module) {
  // All of these may wait for a GPU.
  auto def = [&](const char* name, auto function) {
    module.def(name, function, nb::call_guard<nb::gil_scoped_release>());
  };
  def("connect", [](int from, int to) { return Name(Connect(GpuOf(from), GpuOf(to))); });
  def("link",
      [](int from, const std::string& bus) { return Name(InterconnectTo(GpuOf(from), bus)); });
  def("gpu", [](int device) {
    const int gpu = GpuOf(device);
    return std::tuple(BusOf(gpu), GpuAttribute(gpu, cudaDevAttrMultiProcessorCount),
                      DevicesOn(gpu));
  });
  def("is_one_shot", [](int64_t bytes, const Devices& devices) {
    const bool one_gpu = std::ranges::all_of(devices, [&](int device) {
      return OrdinalOf(device) && OrdinalOf(devices[0]) && GpuOf(device) == GpuOf(devices[0]);
    });
    return DefaultAlgorithm(bytes, devices.size(), one_gpu) == Algorithm::kOneShot;
  });

  def("add_shared_group", AddSharedCommunicator);
  def("export_workspace", [](const Devices& devices, int rank) {
    return BitCast<Handle>(OpenCommunicator(devices)->Export(rank));
  });
  def("import_workspace", [](const Devices& devices, int rank, const Handle& handle) {
    OpenCommunicator(devices)->Import(rank, BitCast<cudaIpcMemHandle_t>(handle));
  });
  def("verify_imports", [](const Devices& devices) { OpenCommunicator(devices)->VerifyImports(); });
  def("close_group", [](const Devices& devices) { OpenCommunicator(devices)->Close(); });
  def("drop_group", DropCommunicator);
  def("groups", [] {
    std::vector<std::tuple<Devices, bool, int64_t>> groups;
    for (auto [devices, in_use, bytes] : ListCommunicators())
      groups.emplace_back(devices, in_use, bytes);
    return groups;
  });
}

}  // namespace jaxreduce::gpu
