#include "gpu/collectives/launch.h"

#include <mutex>
#include <set>
#include <utility>

#include "gpu/fused/all_reduce_rms_norm.h"
#include "gpu/quantize/quantize.h"
#include "platform/graph_memory.h"
#include "platform/launch.h"

namespace jaxreduce::gpu {
namespace {

Kernel FindKernel(const Collective& c, const Plan& plan, int ranks) {
  if (c.operation == Operation::kAllGather) return AllGatherKernel(ranks);
  if (c.compression != Compression::kNone) {
    return CompressedKernel(c.operation, c.compression, c.dtype, ranks);
  }
  if (plan.algorithm == Algorithm::kOneShot) return OneShotKernel(plan.protocol, c.dtype, ranks);
  return TwoShotKernel(c.operation, plan.protocol, c.dtype, ranks);
}

}  // namespace

void LoadKernels(const Communicator& comm) {
  static std::mutex mutex;
  static std::set<std::pair<int, int>> loaded;
  static std::set<int> reserved;
  std::lock_guard lock(mutex);
  for (int rank : comm.own_ranks()) {
    const std::pair key(comm.gpu(rank), UnrolledRanks(comm.ranks()));
    if (loaded.contains(key)) continue;
    OnGpu(comm.gpu(rank), [&] {
      const int ranks = comm.ranks(), ranks_per_gpu = DevicesOn(comm.gpu(rank));
      if (ranks_per_gpu > 1 && reserved.insert(comm.gpu(rank)).second)
        ReserveGraphMemory(ranks_per_gpu);
      Load(BarrierKernel());
      Load(BeginRunKernel());
      Load(AllGatherKernel(ranks));
      LoadNorms(ranks);
      LoadQuantizers();
      for (Dtype dtype : kFloatDtypes) {
        for (Protocol protocol : {Protocol::kLowLatency, Protocol::kSimple}) {
          Load(OneShotKernel(protocol, dtype, ranks));
        }
        for (Operation operation : {Operation::kAllReduce, Operation::kReduceScatter}) {
          for (Protocol protocol : {Protocol::kLowLatency, Protocol::kSimple}) {
            Load(TwoShotKernel(operation, protocol, dtype, ranks));
          }
          for (Compression compression : {Compression::kQ8, Compression::kQ6, Compression::kQ4}) {
            Load(CompressedKernel(operation, compression, dtype, ranks));
          }
        }
      }
    });
    loaded.insert(key);
  }
}

void Launch(const Collective& collective, const Plan& plan, const DeviceComm& device_comm,
            const void* input, void* output, cudaStream_t stream, const Overlap& overlap) {
  RequireAligned(input, output);
  KernelParams params{.input = input,
                      .output = output,
                      .length = plan.chunks.length,
                      .tile = plan.tile,
                      .has_nan = collective.has_nan,
                      .discards = plan.discards,
                      .divisor = Divisor(collective.mean, device_comm.ranks),
                      .comm = device_comm,
                      .starts = {},
                      .overlap = overlap};
  for (int rank = 0; rank < device_comm.ranks; ++rank)
    params.starts[rank] = plan.chunks.Start(rank);
  // A communication kernel's blocks come in pairs, as the matmul's do. Single ones could leave that
  // a lone SM in each of several clusters of the GPU, which it couldn't use.
  const bool overlapped = overlap.progress.counts != nullptr;
  Enqueue(FindKernel(collective, plan, device_comm.ranks), params, stream,
          {.grid = plan.blocks,
           .block = dim3(plan.threads, plan.thread_groups),
           .in_pairs = overlapped && plan.blocks % 2 == 0,
           .beside_previous = overlapped && collective.operation == Operation::kReduceScatter});
}

void LaunchBeginRun(const DeviceComm& device_comm, int64_t run, cudaStream_t stream) {
  KernelParams params{};
  params.length = run;
  params.comm = device_comm;
  Enqueue(BeginRunKernel(), params, stream, {.grid = 1, .block = 1});
}

void LaunchBarrier(const DeviceComm& device_comm, cudaStream_t stream) {
  KernelParams params{};
  params.comm = device_comm;
  Enqueue(BarrierKernel(), params, stream, {.grid = 1, .block = kWarp});
}

}  // namespace jaxreduce::gpu
