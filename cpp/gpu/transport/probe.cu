#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <thread>
#include <vector>

#include "gpu/transport/probe.h"
#include "platform/launch.h"
#include "platform/memory.h"
#include "runtime/settings.h"

namespace jaxreduce::gpu {
namespace {

constexpr int kPatternWords = kPatternBytes / sizeof(uint32_t);

__host__ __device__ uint32_t Pattern(uint32_t i) { return (i + 1) * 0x9e3779b9u; }

__global__ void StorePattern(uint32_t* words) { words[threadIdx.x] = Pattern(threadIdx.x); }

constexpr int kNoGpu = -1;
std::atomic<int> hanging_gpu = kNoGpu;

// `work` may outlive this call, so it must own what it uses. The deadline leaves other processes
// time to hear of the failure before their own timeout.
void ProbeOn(int gpu, std::function<void()> work) {
  using Seconds = std::chrono::duration<double>;
  const Seconds deadline = std::clamp(Seconds(Timeout()) / 2, Seconds(2), Seconds(30));
  std::packaged_task<void()> task([gpu, work] { OnGpu(gpu, work); });
  std::future<void> done = task.get_future();
  std::thread(std::move(task)).detach();
  if (done.wait_for(deadline) == std::future_status::ready) return done.get();
  hanging_gpu = gpu;
  ThrowIfProbeHangs();
}

}  // namespace

void WritePattern(int gpu, std::byte* target) {
  ProbeOn(gpu, [=] {
    kKernel<StorePattern>.Enqueue(reinterpret_cast<uint32_t*>(target), SetupStream(),
                                  {.grid = 1, .block = kPatternWords});
    Synchronize(SetupStream(), Concat("GPU ", gpu, " can't write to its peer"));
  });
}

bool HoldsPattern(int gpu, const std::byte* memory) {
  const auto words = std::make_shared<std::vector<uint32_t>>(kPatternWords);
  ProbeOn(gpu, [=] { Copy(words->data(), memory, kPatternBytes); });
  for (int i = 0; i < kPatternWords; ++i) {
    if ((*words)[i] != Pattern(i)) return false;
  }
  return true;
}

bool ProbeHangs() { return hanging_gpu != kNoGpu; }

void ThrowIfProbeHangs() {
  if (!ProbeHangs()) return;
  throw Error("a test of peer access did not finish on GPU ", hanging_gpu.load(),
              ". If peer access hangs on this machine, set NCCL_P2P_DISABLE=1 and start again");
}

}  // namespace jaxreduce::gpu
