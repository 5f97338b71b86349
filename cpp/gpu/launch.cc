#include "gpu/launch.h"

#include <mutex>
#include <set>
#include <utility>

namespace jaxreduce::gpu {
namespace {

void Load(Kernel kernel) {
  cudaFuncAttributes attributes;
  Check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel)),
        "can't load a kernel");
}

void Enqueue(Kernel kernel, dim3 grid, dim3 block, Call call, cudaStream_t stream) {
  void* arguments[] = {&call};
  Check(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), grid, block, arguments, 0, stream),
        "can't launch a kernel");
}

Kernel FindKernel(const Collective& c, const Plan& plan, int ranks) {
  if (c.operation == Operation::kAllGather) return AllGatherKernel(ranks);
  if (c.compression != Compression::kNone) {
    return CompressedKernel(c.operation, c.compression, c.dtype, ranks);
  }
  if (plan.algorithm == Algorithm::kOneShot) return OneShotKernel(plan.protocol, c.dtype, ranks);
  return TwoShotKernel(c.operation, plan.protocol, c.dtype, ranks);
}

bool IsAligned(const void* buffer) {
  return reinterpret_cast<uintptr_t>(buffer) % kVectorBytes == 0;
}

}  // namespace

void LoadKernels(const Group& group) {
  static std::mutex mutex;
  static std::set<std::pair<int, int>> loaded;
  std::lock_guard lock(mutex);
  for (int rank = 0; rank < group.ranks(); ++rank) {
    const std::pair key(group.card(rank), UnrolledRanks(group.ranks()));
    if (loaded.contains(key)) continue;
    OnCard(group.card(rank), [&] {
      const int ranks = group.ranks();
      Load(BarrierKernel());
      Load(BeginRunKernel());
      Load(AllGatherKernel(ranks));
      for (Dtype dtype : {Dtype::kFloat32, Dtype::kFloat16, Dtype::kBFloat16}) {
        for (Operation operation : {Operation::kAllReduce, Operation::kReduceScatter}) {
          for (Protocol protocol : {Protocol::kEager, Protocol::kStream}) {
            Load(OneShotKernel(protocol, dtype, ranks));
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
            const void* input, void* output, cudaStream_t stream) {
  if (!IsAligned(input) || !IsAligned(output)) {
    throw Error("a buffer at ", input, " or ", output, " is not aligned to 16 bytes");
  }
  Call call{.input = input,
            .output = output,
            .length = plan.pieces.length,
            .tile = plan.tile,
            .has_nan = collective.has_nan,
            .divisor = Divisor(collective.mean, endpoint.ranks),
            .endpoint = endpoint,
            .starts = {}};
  for (int rank = 0; rank < endpoint.ranks; ++rank) call.starts[rank] = plan.pieces.Start(rank);
  Enqueue(FindKernel(collective, plan, endpoint.ranks), plan.blocks, dim3(plan.threads, plan.teams),
          call, stream);
}

void LaunchBeginRun(const Endpoint& endpoint, int64_t run, cudaStream_t stream) {
  Call call{};
  call.length = run;
  call.endpoint = endpoint;
  Enqueue(BeginRunKernel(), 1, 1, call, stream);
}

void LaunchBarrier(const Endpoint& endpoint, cudaStream_t stream) {
  Call call{};
  call.endpoint = endpoint;
  Enqueue(BarrierKernel(), 1, kWarp, call, stream);
}

}  // namespace jaxreduce::gpu
