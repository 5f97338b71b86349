#include "gpu/collectives/launch.h"

#include <algorithm>
#include <atomic>

namespace jaxreduce::gpu {
namespace {

std::atomic<int64_t> lending_launches = 0, refusing_launches = 0;

// An operand can come from any allocator, such as another library's, so each buffer is checked.
bool Lends(const Plan& plan, std::span<const Array> arrays) {
  Reach reach(plan.direct_gpus);
  auto can_lend = [&](const void* buffer) {
    return reinterpret_cast<uintptr_t>(buffer) % kVectorBytes == 0 && reach.Includes(buffer);
  };
  const bool lends = std::ranges::all_of(
      arrays, [&](const Array& array) { return can_lend(array.input) && can_lend(array.output); });
  ++(lends ? lending_launches : refusing_launches);
  return lends;
}

}  // namespace

std::pair<int64_t, int64_t> DirectLaunches() { return {lending_launches, refusing_launches}; }

KernelParams ParamsOf(const Collective& collective, const Plan& plan, const DeviceComm& device_comm,
                      std::span<const Array> arrays) {
  KernelParams params{.input = nullptr,
                      .output = nullptr,
                      .length = plan.chunks.length,
                      .tile = plan.tile,
                      .has_nan = collective.has_nan,
                      .discards = plan.discards,
                      .lends = plan.is_direct() && Lends(plan, arrays),
                      .divisor = Divisor(collective.reduce_op, device_comm.ranks),
                      .comm = device_comm,
                      .starts = {},
                      .overlap = {}};
  for (int rank = 0; rank < device_comm.ranks; ++rank) {
    params.starts[rank] = plan.chunks.Start(rank);
  }
  return params;
}

void Launch(const Collective& collective, const Plan& plan, const DeviceComm& device_comm,
            const void* input, void* output, Stream stream, const Overlap& overlap) {
  RequireAligned(input, output);
  if (input == output && !plan.CanBeInPlace(device_comm.ranks)) {
    throw Error(collective.traits().target, " can't write this result over its operand");
  }
  const Array array{collective, input, output};
  KernelParams params = ParamsOf(collective, plan, device_comm, {&array, 1});
  params.input = input;
  params.output = output;
  params.overlap = overlap;
  // Beside a GEMM, blocks come in pairs as the GEMM's do. Single blocks could leave one free SM in
  // each of several clusters of the GPU, and the GEMM could not use those.
  const bool overlapped = overlap.progress.counts != nullptr;
  plan.kernel->Enqueue(
      params, stream,
      {.grid = plan.blocks,
       .block = dim3(plan.threads, plan.thread_groups),
       .in_pairs = overlapped && plan.blocks % 2 == 0,
       .beside_previous = overlapped && collective.operation == Operation::kReduceScatter});
}

}  // namespace jaxreduce::gpu
