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

std::string Name(Connection connection) {
  if (connection == Connection::kSameCard) return "same card";
  if (connection == Connection::kHidden) return "hidden";
  return connection == Connection::kNvLink ? "nvlink" : "pcie";
}

}  // namespace

void ExportGroups(nb::module_& module) {
  // All of these may wait for a card.
  auto def = [&](const char* name, auto function) {
    module.def(name, function, nb::call_guard<nb::gil_scoped_release>());
  };
  def("connect", [](int from, int to) { return Name(Connect(CardOf(from), CardOf(to))); });
  def("link", [](int from, const std::string& bus) { return Name(LinkTo(CardOf(from), bus)); });
  def("card", [](int device) {
    const int card = CardOf(device);
    return std::tuple(BusOf(card), CardAttribute(card, cudaDevAttrMultiProcessorCount),
                      DevicesOn(card));
  });
  def("is_one_shot", [](int64_t bytes, const Devices& devices) {
    const bool one_card = std::ranges::all_of(devices, [&](int device) {
      return OrdinalOf(device) && OrdinalOf(devices[0]) && CardOf(device) == CardOf(devices[0]);
    });
    return DefaultAlgorithm(bytes, devices.size(), one_card) == Algorithm::kOneShot;
  });

  def("add_shared_group", AddSharedGroup);
  def("export_workspace", [](const Devices& devices, int rank) {
    return BitCast<Handle>(OpenGroup(devices)->Export(rank));
  });
  def("import_workspace", [](const Devices& devices, int rank, const Handle& handle) {
    OpenGroup(devices)->Import(rank, BitCast<cudaIpcMemHandle_t>(handle));
  });
  def("verify_imports", [](const Devices& devices) { OpenGroup(devices)->VerifyImports(); });
  def("close_group", [](const Devices& devices) { OpenGroup(devices)->Close(); });
  def("drop_group", DropGroup);
  def("groups", [] {
    std::vector<std::tuple<Devices, bool, int64_t>> groups;
    for (auto [devices, in_use, bytes] : ListGroups()) groups.emplace_back(devices, in_use, bytes);
    return groups;
  });
}

}  // namespace jaxreduce::gpu
