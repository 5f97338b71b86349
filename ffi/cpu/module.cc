// jaxreduce._src._cpu: the XLA handlers for CPU devices.
#include <cstring>

#include "cpu/async_input.h"
#include "cpu/collectives.h"
#include "cpu/quantize.h"
#include "cpu/rendezvous.h"
#include "cpu/repack.h"
#include "ffi/common/decode_repacking.h"
#include "ffi/common/export.h"
#include "ffi/cpu/call_site.h"
#include "ffi/cpu/exchanges.h"

namespace jaxreduce::cpu {
namespace {

Buffers BuffersOf(const Arrived& all) {
  Buffers buffers;
  for (const Operands* theirs : all) {
    buffers.inputs.push_back(theirs->input);
    buffers.outputs.push_back(theirs->output);
    buffers.norms.push_back(theirs->norm);
    buffers.arrays.push_back(theirs->arrays);
  }
  return buffers;
}

template <Operation kOperation>
ffi::Future Execute(CpuCallSite* site, ffi::RunId run, int32_t device, ffi::ThreadPool pool,
                    ffi::Dictionary attributes, ffi::RemainingArgs inputs,
                    ffi::RemainingRets outputs) {
  Operands operands;
  const ffi::Error error = Guard([&] {
    const int ranks = site->Find(device).ranks;
    operands.arrays = DecodeArrays(kOperation, ranks, attributes, inputs, outputs);
  });
  if (error.failure()) return Failed(error);
  return Join(*site, run, device, pool, operands,
              [](const Arrived& all) { return MakeCombinedJob(BuffersOf(all)); });
}

ffi::Future AllReduceNorm(CpuCallSite* site, ffi::RunId run, int32_t device, ffi::ThreadPool pool,
                          ffi::Dictionary attributes, Buffer input, Buffer residual, Buffer weight,
                          Result total, Result normed, Result scales) {
  const Operands operands{input.untyped_data(), total->untyped_data(),
                          DecodeNormBuffers(residual, weight, *normed, *scales)};
  return Join(*site, run, device, pool, operands, [&](const Arrived& all) {
    const int ranks = all.size();
    return MakeNormJob(DecodeCollective(Operation::kAllReduce, ranks, attributes, input, *total),
                       DecodeNorm(attributes, input, residual, weight, *normed, *scales),
                       BuffersOf(all));
  });
}

void FinishOn(ffi::ThreadPool& pool, const std::shared_ptr<Job>& job) {
  for (int64_t thread = 1; thread < std::min(job->slices(), pool.num_threads()); ++thread) {
    pool.Schedule([job] { job->Finish(); });
  }
  job->Finish();
}

ffi::Error QuantizeFp8(CpuCallSite*, ffi::RunId, int32_t, ffi::ThreadPool pool,
                       ffi::Dictionary attributes, Buffer input, Buffer parameter, Result codes,
                       Result scales, Result /*maxima*/) {
  return Guard([&] {
    Quantize(DecodeQuantization(attributes, input, parameter, *codes, *scales),
             [&](std::shared_ptr<Job> job) { FinishOn(pool, job); });
  });
}

template <bool kPacks>
ffi::Error RepackArrays(CpuCallSite*, ffi::RunId, int32_t, ffi::ThreadPool pool,
                        ffi::Dictionary attributes, ffi::RemainingArgs inputs,
                        ffi::RemainingRets outputs) {
  return Guard([&] {
    for (const Repacking& part : DecodeRepacking(kPacks, attributes, inputs, outputs)) {
      FinishOn(pool, MakeRepackingJob(part));
    }
  });
}

// The results are aliases of the operands, so there is nothing to copy.
ffi::Future Barrier(CpuCallSite* site, ffi::RunId run, int32_t device, ffi::ThreadPool pool,
                    ffi::Dictionary, ffi::RemainingArgs, ffi::RemainingRets) {
  return Join(*site, run, device, pool, {},
              [](const Arrived&) { return std::make_shared<Job>(0, nullptr); });
}

ffi::Error CopyWhenRaised(CpuCallSite* site, ffi::RunId, int32_t, ffi::ThreadPool, ffi::Dictionary,
                          Buffer input, ffi::Buffer<ffi::U32> signals, Result output) {
  return Guard([&] {
    AwaitChunks({signals.typed_data(), signals.element_count()}, site->timeout);
    std::memcpy(output->untyped_data(), input.untyped_data(), input.size_bytes());
  });
}

XLA_FFI_DEFINE_HANDLER(kInstantiate, Instantiate<CpuCallSite>, ffi::Ffi::BindInstantiate().Attrs());
XLA_FFI_DEFINE_HANDLER(kCopyWhenRaised, CopyWhenRaised,
                       Bind().Arg<Buffer>().Arg<ffi::Buffer<ffi::U32>>().Ret<Buffer>());
XLA_FFI_DEFINE_HANDLER(kAllReduceNorm, AllReduceNorm, (WithBuffers<3, 3>(Bind())));
XLA_FFI_DEFINE_HANDLER(kQuantizeFp8, QuantizeFp8, (WithBuffers<2, 3>(Bind())));
XLA_FFI_DEFINE_HANDLER(kPack, RepackArrays<true>, Bind().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER(kUnpack, RepackArrays<false>, Bind().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER(kBarrier, Barrier, Bind().RemainingArgs().RemainingRets());

}  // namespace

NB_MODULE(_cpu, module) {
  std::vector<Target> targets = {{"jaxreduce_all_reduce_norm", kAllReduceNorm},
                                 {"jaxreduce_quantize_fp8", kQuantizeFp8},
                                 {"jaxreduce_copy_when_raised", kCopyWhenRaised},
                                 {"jaxreduce_pack", kPack},
                                 {"jaxreduce_unpack", kUnpack},
                                 {"jaxreduce_barrier", kBarrier}};
  AddCollectives(targets, []<class Known>(Known) {
    XLA_FFI_DEFINE_HANDLER(kHandler, Execute<Known::value>, Bind().RemainingArgs().RemainingRets());
    return kHandler;
  });
  HandlersOfExchanges().AddTo(targets);
  Export<CpuCallSite>(module, kInstantiate, targets);
  module.attr("has_sm90_gemm") = false;
  module.def("check", ThrowIfAnyGroupFailed);
  module.def("forget_failures", ForgetFailures);
}

}  // namespace jaxreduce::cpu
