// Our all-reduce beside vLLM's and TensorRT-LLM's, and through host memory. The ranks share one
// GPU.
#include <cmath>
#include <cstdio>

#include "peers.cuh"
#include "timer.h"

namespace jaxreduce::gpu {
namespace {

constexpr int64_t kSizes[] = {4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20};
constexpr int64_t kMaxBytes = 64 << 20;
constexpr Data kData{.seed = 1, .integers = true};  // the peers don't all sum in rank order

int CallsFor(int64_t bytes) { return bytes <= 1 << 20 ? 200 : 40; }

void Summarize(const char* peers, const std::vector<double>& speedups) {
  double log_sum = 0;
  for (double speedup : speedups) log_sum += std::log(speedup);
  std::printf("over the best %s: geometric mean %.3fx, least %.3fx\n", peers,
              std::exp(log_sum / speedups.size()), std::ranges::min(speedups));
}

template <int kRanks>
void AgainstPeers(std::vector<double>& speedups, std::vector<double>& with_registered) {
  Rig rig(kRanks, kMaxBytes);
  Vllm<kRanks> vllm(rig, kMaxBytes);
  TensorRtLlm<kRanks> tensorrt(rig);
  for (int64_t bytes : kSizes) {
    const Collective collective{Dtype::kBFloat16, bytes / 2};
    auto time = [&](auto enqueue) {
      return CheckedMicroseconds(rig, collective, kData, CallsFor(bytes), enqueue);
    };
    const double ours = time([&](int rank) { rig.Run(rank, collective); });
    double staged = INFINITY, registered = INFINITY, lamport = NAN;
    for (int stages : {1, 2}) {
      staged = std::fmin(staged, time([&](int rank) {
                           vllm.Stage(rank, bytes);
                           vllm.Run(rank, bytes, stages);
                         }));
      registered = std::fmin(registered, time([&](int rank) { vllm.Run(rank, bytes, stages); }));
    }
    if (bytes <= tensorrt.kMaxBytes) lamport = time([&](int rank) { tensorrt.Run(rank, bytes); });
    speedups.push_back(std::fmin(staged, lamport) / ours);
    with_registered.push_back(std::fmin(speedups.back(), registered / ours));
    std::printf("%5d %8ld %6d %9.2f %9.2f %12.2f %7.2fx %15.2f\n", kRanks, bytes >> 10,
                MakePlan(collective, rig.shape()).blocks, ours, staged, lamport, speedups.back(),
                registered);
  }
}

// A kernel that hides the link's latency reaches the same rate at every large size.
void ThroughHostMemory(int ranks) {
  Rig rig(ranks, kMaxBytes, {.transport = &kPinnedHost});
  for (int64_t bytes : kSizes) {
    const Collective collective{Dtype::kBFloat16, bytes / 2};
    const double time = CheckedMicroseconds(
        rig, collective, kData, bytes < 1 << 20 ? 50 : 2,
        [&](int rank) { rig.Run(rank, collective); }, 3);
    const bool one_shot = MakePlan(collective, rig.shape()).algorithm == Algorithm::kOneShot;
    const double sent = bytes * (ranks - 1.0) * (one_shot ? ranks : 2);
    std::printf("%5d %8ld %10s %10.1f %14.1f\n", ranks, bytes >> 10,
                one_shot ? "one-shot" : "two-shot", time, sent / time / 1e3);
  }
}

}  // namespace
}  // namespace jaxreduce::gpu

int main() {
  using namespace jaxreduce::gpu;
  ConfigureDriver();
  PrintConditions();
  std::printf("ranks      KiB blocks jaxreduce      vLLM TensorRT-LLM  speedup vLLM registered\n");
  std::vector<double> speedups, with_registered;
  AgainstPeers<2>(speedups, with_registered);
  AgainstPeers<4>(speedups, with_registered);
  AgainstPeers<8>(speedups, with_registered);
  Summarize("peer that stages its input", speedups);
  Summarize("of all peers", with_registered);

  std::printf("\nWorkspaces in pinned host memory\n");
  std::printf("ranks      KiB  algorithm  jaxreduce GB/s each way\n");
  for (int ranks : {2, 4, 8}) ThroughHostMemory(ranks);
}
