// jaxreduce._src._cuda: the XLA handlers for NVIDIA GPUs.
#include <nanobind/stl/string.h>

#include <map>
#include <string>
#include <vector>

#include "comm/meeting.h"
#include "decode.h"
#include "export.h"
#include "gpu/launch.h"

namespace jaxreduce::gpu {
namespace {

// Allocates and loads all that its calls need, so that running them never has to.
struct GpuSite : Site {
  GpuSite(ffi::Span<const int32_t> devices, ffi::Span<const int32_t> group_sizes)
      : Site(devices, group_sizes) {
    for (const Devices& members : groups) {
      opened.push_back(&Group::Of(members));
      LoadKernels(*opened.back());
    }
    for (int device : devices) {
      for (int other : devices) {
        if (other != device && CardOf(other) == CardOf(device)) neighbours[device].push_back(other);
      }
    }
  }

  Devices NeighboursOf(int device) const {
    const auto it = neighbours.find(device);
    return it == neighbours.end() ? Devices{} : it->second;
  }

  static inline ffi::TypeId id = {};

  std::vector<Group*> opened;
  std::map<int, Devices> neighbours;
};

// Every collective takes the result of a gate, and XLA merges a program's equal gates into one.
// A gate is never part of a CUDA graph, so it runs on the host in every run, after XLA has loaded
// the program's modules. That is where ranks meet, and where an earlier failure is raised.
ffi::Error Gate(GpuSite* site, ffi::RunId run, int32_t device, ffi::Dictionary, cudaStream_t stream,
                ffi::RemainingArgs, ffi::RemainingRets) {
  return Guard([&] {
    const auto [index, rank] = site->Find(device);
    Group& group = *site->opened[index];
    group.ThrowIfFailed();
    if (group.EnterRun(rank, run.run_id)) {
      Meet({run.run_id, site->serial, 0}, group, rank, site->NeighboursOf(device), site->timeout);
      LaunchBeginRun(group.EndpointOf(rank, site->serial, site->timeout), run.run_id, stream);
    }
  });
}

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
    const bool together = capture == cudaStreamCaptureStatusNone && !neighbours.empty();
    if (together) Meet({run.run_id, site.serial, 0}, group, rank, neighbours, site.timeout);
    try {
      launch(group, group.EndpointOf(rank, site.serial, site.timeout));
    } catch (const Error&) {
      group.Fail(rank, {Cause::kNoLaunch, static_cast<uint16_t>(rank)});  // its peers would wait
      throw;
    }
    if (together) Meet({run.run_id, site.serial, 1}, group, rank, neighbours, site.timeout);
  });
}

template <Operation kOperation>
ffi::Error Execute(GpuSite* site, ffi::RunId run, int32_t device, ffi::Dictionary attributes,
                   cudaStream_t stream, ffi::AnyBuffer input, ffi::AnyBuffer /*gate*/,
                   ffi::Result<ffi::AnyBuffer> output) {
  return Run(*site, run, device, stream, [&](const Group& group, const Endpoint& endpoint) {
    const Collective collective =
        DecodeCollective(kOperation, group.ranks(), attributes, input, *output);
    Launch(collective, MakePlan(collective, group), endpoint, input.untyped_data(),
           output->untyped_data(), stream);
  });
}

// The results are aliases of the operands, so there is nothing to copy.
ffi::Error Barrier(GpuSite* site, ffi::RunId run, int32_t device, ffi::Dictionary,
                   cudaStream_t stream, ffi::RemainingArgs, ffi::RemainingRets) {
  return Run(*site, run, device, stream,
             [&](const Group&, const Endpoint& endpoint) { LaunchBarrier(endpoint, stream); });
}

std::string DescribeConnection(int from, int to) {
  switch (Connect(CardOf(from), CardOf(to))) {
    case Connection::kSameCard:
      return "same card";
    case Connection::kNvLink:
      return "nvlink";
    default:
      return "pcie";
  }
}

auto Bind() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::State<GpuSite>>()
      .Ctx<ffi::RunId>()
      .Ctx<ffi::DeviceOrdinal>()
      .Attrs()
      .Ctx<ffi::PlatformStream<cudaStream_t>>();
}

auto BindCollective() {
  return Bind().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>();
}

constexpr ffi::Traits kInGraphs = ffi::Traits::kCmdBufferCompatible;

XLA_FFI_DEFINE_HANDLER(kInstantiate, Instantiate<GpuSite>, ffi::Ffi::BindInstantiate().Attrs());
XLA_FFI_DEFINE_HANDLER(kGate, Gate, Bind().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER(kAllReduce, Execute<Operation::kAllReduce>, BindCollective(), {kInGraphs});
XLA_FFI_DEFINE_HANDLER(kReduceScatter, Execute<Operation::kReduceScatter>, BindCollective(),
                       {kInGraphs});
XLA_FFI_DEFINE_HANDLER(kAllGather, Execute<Operation::kAllGather>, BindCollective(), {kInGraphs});
XLA_FFI_DEFINE_HANDLER(kBarrier, Barrier, Bind().RemainingArgs().RemainingRets(), {kInGraphs});

}  // namespace

NB_MODULE(_cuda, module) {
  Export<GpuSite>(module, kInstantiate,
                  {{"jaxreduce_gate", kGate},
                   {"jaxreduce_all_reduce", kAllReduce},
                   {"jaxreduce_reduce_scatter", kReduceScatter},
                   {"jaxreduce_all_gather", kAllGather},
                   {"jaxreduce_barrier", kBarrier}});
  module.def("check", Group::CheckAll);
  module.def("connect", DescribeConnection, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace jaxreduce::gpu
