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

void LoadKernels(const Group& group) {
  static std::mutex mutex;
  static std::set<std::pair<int, int>> loaded;
  static std::set<int> reserved;
  std::lock_guard lock(mutex);
  for (int rank : group.own_ranks()) {
    const std::pair key(group.card(rank), UnrolledRanks(group.ranks()));
    if (loaded.contains(key)) continue;
    OnCard(group.card(rank), [&] {
      const int ranks = group.ranks(), sharers = DevicesOn(group.card(rank));
      if (sharers > 1 && reserved.insert(group.card(rank)).second) ReserveGraphMemory(sharers);
      Load(BarrierKernel());
      Load(BeginRunKernel());
      Load(AllGatherKernel(ranks));
      LoadNorms(ranks);
      LoadQuantizers();
      for (Dtype dtype : kFloatDtypes) {
        for (Protocol protocol : {Protocol::kEager, Protocol::kStream}) {
          Load(OneShotKernel(protocol, dtype, ranks));
        }
        for (Operation operation : {Operation::kAllReduce, Operation::kReduceScatter}) {
          for (Protocol protocol : {Protocol::kEager, Protocol::kStream}) {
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

void Launch(const Collective& collective, const Plan& plan, const Endpoint& endpoint,
            const void* input, void* output, cudaStream_t stream, const Overlap& overlap) {
  RequireAligned(input, output);
  Call call{.input = input,
            .output = output,
            .length = plan.pieces.length,
            .tile = plan.tile,
            .has_nan = collective.has_nan,
            .discards = plan.discards,
            .divisor = Divisor(collective.mean, endpoint.ranks),
            .endpoint = endpoint,
            .starts = {},
            .overlap = overlap};
  for (int rank = 0; rank < endpoint.ranks; ++rank) call.starts[rank] = plan.pieces.Start(rank);
  // A mover's blocks come in pairs, as the matmul's do. Single ones could leave that a lone SM in
  // each of several clusters of the card, which it couldn't use.
  const bool mover = overlap.progress.counts != nullptr;
  Enqueue(FindKernel(collective, plan, endpoint.ranks), call, stream,
          {.grid = plan.blocks,
           .block = dim3(plan.threads, plan.teams),
           .in_pairs = mover && plan.blocks % 2 == 0,
           .beside_previous = mover && collective.operation == Operation::kReduceScatter});
}

void LaunchBeginRun(const Endpoint& endpoint, int64_t run, cudaStream_t stream) {
  Call call{};
  call.length = run;
  call.endpoint = endpoint;
  Enqueue(BeginRunKernel(), call, stream, {.grid = 1, .block = 1});
}

void LaunchBarrier(const Endpoint& endpoint, cudaStream_t stream) {
  Call call{};
  call.endpoint = endpoint;
  Enqueue(BarrierKernel(), call, stream, {.grid = 1, .block = kWarp});
}

}  // namespace jaxreduce::gpu
