// jaxreduce._src._cuda: the XLA handlers for NVIDIA GPUs.
#include <nanobind/stl/string.h>

#include <string>
#include <vector>

#include "cuda_matmul.h"
#include "cuda_site.h"
#include "export.h"
#include "gpu/async_input.h"

namespace jaxreduce::gpu {
namespace {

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

auto BindCollective() {
  return BindStream().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>();
}

XLA_FFI_DEFINE_HANDLER(kInstantiate, Instantiate<GpuSite>, ffi::Ffi::BindInstantiate().Attrs());
XLA_FFI_DEFINE_HANDLER(kGate, Gate, BindStream().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER(kAllReduce, Execute<Operation::kAllReduce>, BindCollective(), {kInGraphs});
XLA_FFI_DEFINE_HANDLER(kReduceScatter, Execute<Operation::kReduceScatter>, BindCollective(),
                       {kInGraphs});
XLA_FFI_DEFINE_HANDLER(kAllGather, Execute<Operation::kAllGather>, BindCollective(), {kInGraphs});
XLA_FFI_DEFINE_HANDLER(kBarrier, Barrier, BindStream().RemainingArgs().RemainingRets(),
                       {kInGraphs});

}  // namespace

NB_MODULE(_cuda, module) {
  std::vector<Target> targets = MatmulTargets();
  targets.insert(targets.end(), {{"jaxreduce_gate", kGate},
                                 {"jaxreduce_all_reduce", kAllReduce},
                                 {"jaxreduce_reduce_scatter", kReduceScatter},
                                 {"jaxreduce_all_gather", kAllGather},
                                 {"jaxreduce_barrier", kBarrier}});
  Export<GpuSite>(module, kInstantiate, targets);
  module.def("check", [] {
    Group::CheckAll();
    ThrowIfChunkWasLate();
  });
  module.def("connect", DescribeConnection, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace jaxreduce::gpu
