// jaxreduce._src._cuda: the XLA handlers for NVIDIA GPUs.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <vector>

#include "ffi/common/decode_repacking.h"
#include "ffi/common/export.h"
#include "ffi/gpu/call_site.h"
#include "ffi/gpu/communicators.h"
#include "ffi/gpu/exchanges.h"
#include "ffi/gpu/fused_sum.h"
#include "ffi/gpu/matmul.h"
#include "ffi/gpu/ragged_dot.h"
#include "ffi/gpu/sliced.h"
#include "gpu/collectives/arrays.h"
#include "gpu/collectives/plan.h"
#include "gpu/collectives/repack.h"
#include "gpu/fused/all_reduce_rms_norm.h"
#include "gpu/fused/collective_matmul.h"
#include "gpu/fused/fused_sum.h"
#include "gpu/gemm/async_input.h"
#include "gpu/quantize/quantize.h"

namespace jaxreduce::gpu {
namespace {

// Every collective comes after a prologue. An API call takes its result, and XLA merges a
// program's equal prologues into one. A prologue is never part of a CUDA graph, so it runs on the
// host in every run, after XLA has loaded the program's modules. It raises an earlier failure, and
// is the ranks' host barrier. One without groups only keeps its branch out of graphs. One with the
// attribute `meets` is only a barrier, around a library's calls.
ffi::Error Prologue(GpuCallSite* site, ffi::RunId run, int32_t device, ffi::Dictionary attributes,
                    Stream stream, ffi::RemainingArgs, ffi::RemainingRets) {
  if (site->groups.empty()) return ffi::Error::Success();
  const TraceRange range("jaxreduce_prologue");
  return Guard([&] {
    const auto [group, rank, ranks, first] = site->Find(device);
    const Communicator& comm = site->guard.comm(group);
    comm.ThrowIfFailed();
    if (!attributes.contains("meets")) {
      const auto number = site->guard.EnterRun(group, rank, run.run_id);
      if (number) LaunchBeginRun(site->DeviceCommOf(comm, rank), *number, stream);
    } else if (Attribute<std::string_view>(attributes, "meets") == "always") {
      site->guard.MeetAlways(group, rank, run.run_id);
    } else {
      site->guard.MeetIfCold(group, rank, run.run_id);
    }
  });
}

// XLA makes one for each prologue when a device begins a run, and keeps it until that is launched.
struct RunState {
  std::unique_ptr<Launching> launching;
  static inline ffi::TypeId id = {};
};

ffi::ErrorOr<std::unique_ptr<RunState>> Prepare(GpuCallSite* site, ffi::RunId run, ffi::Dictionary,
                                                ffi::RemainingArgs, ffi::RemainingRets) {
  return std::make_unique<RunState>(site->guard.HoldOffLoading(run.run_id));
}

template <Operation kOperation>
ffi::Error Execute(GpuCallSite* site, ffi::RunId run, int32_t device, ffi::Dictionary attributes,
                   Stream stream, ffi::RemainingArgs inputs, ffi::RemainingRets outputs) {
  const TraceRange range(TraitsOf(kOperation).target);
  auto launch = [&](const CommShape& shape, const DeviceComm& comm) {
    if (attributes.contains("slices")) {
      const auto [array, slice] =
          DecodeSliced(kOperation, shape.ranks, attributes, inputs, outputs);
      return LaunchSliced(array, slice, shape, comm, stream);
    }
    LaunchArrays(DecodeArrays(kOperation, shape.ranks, attributes, inputs, outputs), shape, comm,
                 stream);
  };
  return LaunchOnRank(*site, run, device, stream, launch);
}

ffi::Error AllReduceNorm(GpuCallSite* site, ffi::RunId run, int32_t device,
                         ffi::Dictionary attributes, Stream stream, Buffer input, Buffer residual,
                         Buffer weight, Buffer /*prologue*/, Result total, Result normed,
                         Result scales) {
  const TraceRange range("jaxreduce_all_reduce_norm");
  auto launch = [&](const CommShape& shape, const DeviceComm& comm) {
    LaunchAllReduceNorm(
        DecodeCollective(Operation::kAllReduce, shape.ranks, attributes, input, *total),
        DecodeNorm(attributes, input, residual, weight, *normed, *scales), shape, comm,
        input.untyped_data(), total->untyped_data(),
        DecodeNormBuffers(residual, weight, *normed, *scales), stream);
  };
  return LaunchOnRank(*site, run, device, stream, launch);
}

ffi::Error QuantizeFp8(GpuCallSite*, ffi::RunId, int32_t, ffi::Dictionary attributes, Stream stream,
                       Buffer input, Buffer parameter, Result codes, Result scales, Result maxima) {
  const TraceRange range("jaxreduce_quantize_fp8");
  return Guard([&] {
    Require(*maxima, ffi::F32, kMaxPartialMaxima);
    LaunchQuantize(DecodeQuantization(attributes, input, parameter, *codes, *scales),
                   static_cast<float*>(maxima->untyped_data()), stream);
  });
}

template <bool kPacks>
ffi::Error RepackArrays(GpuCallSite*, ffi::RunId, int32_t, ffi::Dictionary attributes,
                        Stream stream, ffi::RemainingArgs inputs, ffi::RemainingRets outputs) {
  const TraceRange range(kPacks ? "jaxreduce_pack" : "jaxreduce_unpack");
  return Guard([&] {
    for (const Repacking& part : DecodeRepacking(kPacks, attributes, inputs, outputs)) {
      LaunchRepack(part, stream);
    }
  });
}

// The results are aliases of the operands, so there is nothing to copy.
ffi::Error Barrier(GpuCallSite* site, ffi::RunId run, int32_t device, ffi::Dictionary,
                   Stream stream, ffi::RemainingArgs, ffi::RemainingRets) {
  const TraceRange range("jaxreduce_barrier");
  auto launch = [&](const CommShape&, const DeviceComm& comm) { LaunchBarrier(comm, stream); };
  return LaunchOnRank(*site, run, device, stream, launch);
}

XLA_FFI_DEFINE_HANDLER(kInstantiate, Instantiate<GpuCallSite>, ffi::Ffi::BindInstantiate().Attrs());
XLA_FFI_DEFINE_HANDLER(kPrepare, Prepare,
                       ffi::Ffi::BindPrepare()
                           .Ctx<ffi::State<GpuCallSite>>()
                           .Ctx<ffi::RunId>()
                           .Attrs()
                           .RemainingArgs()
                           .RemainingRets());
XLA_FFI_DEFINE_HANDLER(kPrologue, Prologue, BindStream().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER(kAllReduceNorm, AllReduceNorm, (WithBuffers<4, 3>(BindStream())),
                       {kInGraphs});
XLA_FFI_DEFINE_HANDLER(kQuantizeFp8, QuantizeFp8, (WithBuffers<2, 3>(BindStream())), {kInGraphs});
XLA_FFI_DEFINE_HANDLER(kPack, RepackArrays<true>, BindStream().RemainingArgs().RemainingRets(),
                       {kInGraphs});
XLA_FFI_DEFINE_HANDLER(kUnpack, RepackArrays<false>, BindStream().RemainingArgs().RemainingRets(),
                       {kInGraphs});
XLA_FFI_DEFINE_HANDLER(kBarrier, Barrier, BindStream().RemainingArgs().RemainingRets(),
                       {kInGraphs});

}  // namespace

NB_MODULE(_cuda, module) {
  std::vector<Target> targets = {{"jaxreduce_prologue", kPrologue},
                                 {"jaxreduce_all_reduce_norm", kAllReduceNorm},
                                 {"jaxreduce_quantize_fp8", kQuantizeFp8},
                                 {"jaxreduce_pack", kPack},
                                 {"jaxreduce_unpack", kUnpack},
                                 {"jaxreduce_barrier", kBarrier}};
  AddCollectives(targets, []<class Known>(Known) {
    XLA_FFI_DEFINE_HANDLER(kHandler, Execute<Known::value>,
                           BindStream().RemainingArgs().RemainingRets(), {kInGraphs});
    return kHandler;
  });
  AddMatmuls(targets);
  AddFusedSum(targets);
  AddRaggedDot(targets);
  HandlersOfExchanges().AddTo(targets);
  Export<GpuCallSite>(module, kInstantiate, targets);
  module.attr("run_type") = StateType<RunState>();
  module.attr("targets")["jaxreduce_prologue"]["prepare"] = Capsule(kPrepare);
  ExportCommunicators(module);

  const nb::object constants = module.attr("constants");
  constants["VECTOR_BYTES"] = kVectorBytes;
  constants["CHUNK_ROW_MULTIPLE"] = kChunkRowMultiple;
  constants["RUN_MULTIPLE"] = kRunMultiple;
  constants["CODED_RUN_MULTIPLE"] = kCodedRunMultiple;
  constants["MAX_GROUPED_LENGTH"] = sm90::kMostGroupedLength;
  constants["MAX_PROGRESS_COUNTS"] = kMaxProgressCounts;
  constants["MAX_PARTIAL_MAXIMA"] = kMaxPartialMaxima;
  constants["MAX_FUSED_VECTORS"] = kMaxFusedVectors;
  constants["MAX_ROW_THREADS"] = kMaxRowThreads;
  constants["MAX_ROW_INSTRUCTIONS"] = kMaxRowInstructions;
  constants["MAX_ROW_ARRAYS"] = kMaxRowArrays;
  constants["ROW_SCALARS"] = kRowScalars;
  constants["ROW_VALUES"] = kRowValues;
#define JR_NAME(name) #name,
  constants["ROW_OPERATIONS"] = std::vector<std::string>{JR_ROW_OPERATIONS(JR_NAME)};
#undef JR_NAME
  constants["MAX_SKINNY_ROWS"] = kMaxSkinnyRows;
  constants["MAX_WEIGHTS"] = kMaxWeights;
  constants["SKINNY_COLUMNS"] = kSkinnyColumns;
  constants["SKINNY_DEPTH"] = kSkinnyDepth;
  module.attr("has_sm90_gemm") = sm90::kHasGemm;
  module.def("check", [] {
    ThrowIfAnyGroupFailed();
    ThrowIfChunkWasLate();
  });
  module.def("forget_failures", [] {});  // a failure is kept in a communicator, and freed with it
}

}  // namespace jaxreduce::gpu
