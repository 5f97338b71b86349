// The kernels that move no data.
#include <mutex>
#include <set>

#include "gpu/collectives/control.h"
#include "gpu/collectives/segments.cuh"
#include "gpu/protocol/simple.cuh"
#include "platform/graph_memory.h"
#include "platform/launch.h"

namespace jaxreduce::gpu {
namespace {

struct SetWordParams {
  uint32_t* word;
  uint32_t value;
};

// One empty round.
__global__ void Barrier(const __grid_constant__ DeviceComm comm) {
  SimpleProtocol protocol(comm, 0);
  // There is no output to fill with NaN, and returning would look like success.
  if (!protocol.Open() || !protocol.Exchange()) Trap();
  protocol.Close();
}

__global__ void SetWord(SetWordParams params) { *params.word = params.value; }

__global__ void DoNothing(const __grid_constant__ CombinedParams) {}

void EnqueueNothing(Stream stream) {
  kKernel<DoNothing>.Enqueue({}, stream, {.grid = 1, .block = 1});
}

}  // namespace

void PrepareGpus(const Communicator& comm) {
  for (int rank : comm.own_ranks()) LoadKernelTable(comm.gpu(rank));
}

void PrepareForGraphs(const Communicator& comm) {
  static std::mutex mutex;
  static std::set<int> prepared;
  std::lock_guard lock(mutex);
  for (int rank : comm.own_ranks()) {
    const int gpu = comm.gpu(rank);
    if (prepared.contains(gpu)) continue;
    OnGpu(gpu, [&] { ReserveGraphMemory(DevicesOn(gpu), EnqueueNothing); });
    prepared.insert(gpu);
  }
}

void LaunchSetWord(uint32_t* word, uint32_t value, Stream stream) {
  kKernel<SetWord>.Enqueue({word, value}, stream, {.grid = 1, .block = 1});
}

void LaunchBeginRun(const DeviceComm& comm, uint32_t run, Stream stream) {
  LaunchSetWord(comm.run, run, stream);
}

void LaunchBarrier(const DeviceComm& comm, Stream stream) {
  kKernel<Barrier>.Enqueue(comm, stream, {.grid = 1, .block = kWarp});
}

}  // namespace jaxreduce::gpu
