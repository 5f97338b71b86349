// jaxreduce._src._cuda: the XLA handlers for NVIDIA GPUs.
#include <vector>

#include "ffi/common/export.h"
#include "ffi/gpu/call_site.h"
#include "ffi/gpu/communicators.h"
#include "ffi/gpu/matmul.h"
#include "gpu/fused/all_reduce_rms_norm.h"
#include "gpu/gemm/async_input.h"
#include "gpu/quantize/quantize.h"

namespace jaxreduce::gpu {
namespace {

// Every collective takes the result of a prologue, and XLA merges a program's equal prologues into
// one. A prologue is never part of a CUDA graph, so it runs on the host in every run, after XLA has
// loaded the program's modules. That is where ranks meet, and where an earlier failure is raised.
ffi::Error Prologue(GpuCallSite* site, ffi::RunId run, int32_t device, ffi::Dictionary,
                    cudaStream_t stream, ffi::RemainingArgs, ffi::RemainingRets) {
  return Guard([&] {
    const auto [index, rank] = site->Find(device);
    Communicator& comm = *site->opened[index];
    comm.ThrowIfFailed();
    if (const auto number = comm.EnterRun(rank, run.run_id)) {
      HostBarrier({run.run_id, site->serial, 0}, comm, rank, site->ColocatedWith(device),
                  site->timeout);
      LaunchBeginRun(site->DeviceCommOf(comm, rank), *number, stream);
    }
  });
}

template <Operation kOperation>
ffi::Error Execute(GpuCallSite* site, ffi::RunId run, int32_t device, ffi::Dictionary attributes,
                   cudaStream_t stream, Buffer input, Buffer /*prologue*/, Result output) {
  return Run(*site, run, device, stream,
             [&](const Communicator& comm, const DeviceComm& device_comm) {
               const Collective collective =
                   DecodeCollective(kOperation, comm.ranks(), attributes, input, *output);
               Launch(collective, MakePlan(collective, comm), device_comm, input.untyped_data(),
                      output->untyped_data(), stream);
             });
}

ffi::Error AllReduceNorm(GpuCallSite* site, ffi::RunId run, int32_t device,
                         ffi::Dictionary attributes, cudaStream_t stream, Buffer input,
                         Buffer residual, Buffer weight, Buffer /*prologue*/, Result total,
                         Result normed, Result scales) {
  return Run(*site, run, device, stream,
             [&](const Communicator& comm, const DeviceComm& device_comm) {
               LaunchAllReduceNorm(
                   DecodeCollective(Operation::kAllReduce, comm.ranks(), attributes, input, *total),
                   DecodeNorm(attributes, input, residual, weight, *normed, *scales), comm,
                   device_comm, input.untyped_data(), total->untyped_data(),
                   DecodeNormBuffers(residual, weight, *normed, *scales), stream);
             });
}

ffi::Error QuantizeFp8(GpuCallSite*, ffi::RunId, int32_t, ffi::Dictionary attributes,
                       cudaStream_t stream, Buffer input, Buffer parameter, Result codes,
                       Result scales, Result maxima) {
  return Guard([&] {
    Require(*maxima, ffi::F32, kMaxPartialMaxima);
    LaunchQuantize(DecodeQuantization(attributes, input, parameter, *codes, *scales),
                   static_cast<float*>(maxima->untyped_data()), stream);
  });
}

// The results are aliases of the operands, so there is nothing to copy.
ffi::Error Barrier(GpuCallSite* site, ffi::RunId run, int32_t device, ffi::Dictionary,
                   cudaStream_t stream, ffi::RemainingArgs, ffi::RemainingRets) {
  return Run(*site, run, device, stream, [&](const Communicator&, const DeviceComm& device_comm) {
    LaunchBarrier(device_comm, stream);
  });
}

auto BindCollective() { return WithBuffers<2, 1>(BindStream()); }

XLA_FFI_DEFINE_HANDLER(kInstantiate, Instantiate<GpuCallSite>, ffi::Ffi::BindInstantiate().Attrs());
XLA_FFI_DEFINE_HANDLER(kPrologue, Prologue, BindStream().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER(kAllReduce, Execute<Operation::kAllReduce>, BindCollective(), {kInGraphs});
XLA_FFI_DEFINE_HANDLER(kReduceScatter, Execute<Operation::kReduceScatter>, BindCollective(),
                       {kInGraphs});
XLA_FFI_DEFINE_HANDLER(kAllGather, Execute<Operation::kAllGather>, BindCollective(), {kInGraphs});
XLA_FFI_DEFINE_HANDLER(kAllReduceNorm, AllReduceNorm, (WithBuffers<4, 3>(BindStream())),
                       {kInGraphs});
XLA_FFI_DEFINE_HANDLER(kQuantizeFp8, QuantizeFp8, (WithBuffers<2, 3>(BindStream())), {kInGraphs});
XLA_FFI_DEFINE_HANDLER(kBarrier, Barrier, BindStream().RemainingArgs().RemainingRets(),
                       {kInGraphs});

}  // namespace

NB_MODULE(_cuda, module) {
  std::vector<Target> targets = MatmulTargets();
  targets.insert(targets.end(), {{"jaxreduce_gate", kPrologue},
                                 {"jaxreduce_all_reduce", kAllReduce},
                                 {"jaxreduce_reduce_scatter", kReduceScatter},
                                 {"jaxreduce_all_gather", kAllGather},
                                 {"jaxreduce_all_reduce_norm", kAllReduceNorm},
                                 {"jaxreduce_quantize_fp8", kQuantizeFp8},
                                 {"jaxreduce_barrier", kBarrier}});
  Export<GpuCallSite>(module, kInstantiate, targets);
  module.def("check", [] {
    ThrowIfAnyGroupFailed();
    ThrowIfChunkWasLate();
  });
  ExportCommunicators(module);
}

}  // namespace jaxreduce::gpu
