#include "gpu/collectives/launch.h"

#include <vector>

namespace jaxreduce::gpu {
namespace {

bool LendsArrays(const Plan& plan, std::span<const Array> arrays) {
  std::vector<const void*> buffers;
  for (const Array& array : arrays) buffers.insert(buffers.end(), {array.input, array.output});
  return Lends(plan.direct_gpus, buffers);
}

void Interleave(const OperationTraits& traits, int64_t run, KernelParams& params) {
  const Runs runs(params.length, run, run * params.comm.ranks);
  if (!traits.result_has_ranks) params.input_runs = runs;
  if (!traits.operand_has_ranks) params.output_runs = runs;
  for (int rank = 0; rank < params.comm.ranks; ++rank) params.starts[rank] = rank * run;
}

}  // namespace

KernelParams ParamsOf(const Collective& collective, const Plan& plan, const DeviceComm& device_comm,
                      std::span<const Array> arrays) {
  KernelParams params{.input = nullptr,
                      .output = nullptr,
                      .length = plan.chunks.length,
                      .tile = plan.tile,
                      .has_nan = collective.has_nan,
                      .lends = plan.is_direct() && LendsArrays(plan, arrays),
                      .reduction = {collective.reduce_op, collective.dtype, device_comm.ranks},
                      .comm = device_comm,
                      .starts = {},
                      .input_runs = {},
                      .output_runs = {},
                      .overlap = {}};
  for (int rank = 0; rank < device_comm.ranks; ++rank) {
    params.starts[rank] = plan.chunks.Start(rank);
  }
  return params;
}

void Launch(const Collective& collective, const Plan& plan, const DeviceComm& device_comm,
            const void* input, void* output, Stream stream, const Overlap& overlap, int64_t run) {
  RequireAligned(input, output);
  if (input == output && !plan.CanBeInPlace(device_comm.ranks)) {
    throw Error(collective.traits().target, " can't write this result over its operand");
  }
  const Array array{collective, input, output};
  KernelParams params = ParamsOf(collective, plan, device_comm, {&array, 1});
  params.input = input;
  params.output = output;
  params.overlap = overlap;
  if (run) Interleave(collective.traits(), run, params);
  // Beside a GEMM, blocks come in pairs as the GEMM's do. Single blocks could leave one free SM in
  // each of several clusters of the GPU, and the GEMM could not use those.
  const bool overlapped = overlap.progress.counts != nullptr;
  plan.kernel->Enqueue(params, stream,
                       {.grid = plan.blocks,
                        .block = dim3(plan.threads, plan.thread_groups),
                        .in_pairs = overlapped && plan.blocks % 2 == 0,
                        .beside_previous = overlapped && collective.traits().is_reduction});
}

}  // namespace jaxreduce::gpu
