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
      Load(BarrierKernel());
      for (Dtype dtype : {Dtype::kFloat32, Dtype::kFloat16, Dtype::kBFloat16}) {
        for (Protocol protocol : {Protocol::kEager, Protocol::kStream}) {
          Load(OneShotKernel(protocol, dtype, group.ranks()));
          Load(TwoShotKernel(protocol, dtype, group.ranks()));
        }
      }
    });
    loaded.insert(key);
  }
}

void Launch(const Collective& collective, const Plan& plan, const Endpoint& endpoint,
            const void* input, void* output, cudaStream_t stream) {
  if (collective.bytes() % kVectorBytes != 0 || !IsAligned(input) || !IsAligned(output)) {
    throw Error("a buffer of ", collective.bytes(), " bytes at ", input, " or ", output,
                " is not made of aligned 16-byte vectors");
  }
  Call call{.input = input,
            .output = output,
            .length = plan.pieces.length,
            .tile = plan.tile,
            .divisor = Divisor(collective.mean, endpoint.ranks),
            .endpoint = endpoint,
            .starts = {}};
  for (int rank = 0; rank < endpoint.ranks; ++rank) call.starts[rank] = plan.pieces.Start(rank);
  const auto find = plan.algorithm == Algorithm::kOneShot ? OneShotKernel : TwoShotKernel;
  Enqueue(find(plan.protocol, collective.dtype, endpoint.ranks), plan.blocks,
          dim3(plan.threads, plan.teams), call, stream);
}

void LaunchBarrier(const Endpoint& endpoint, cudaStream_t stream) {
  Call call{};
  call.endpoint = endpoint;
  Enqueue(BarrierKernel(), 1, kWarp, call, stream);
}

}  // namespace jaxreduce::gpu
