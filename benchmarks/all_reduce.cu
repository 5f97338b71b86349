// Our all-reduce beside vLLM's and TensorRT-LLM's; our collectives beside the memory's limit; and
// the all-reduce through host memory. The ranks share one GPU.
#include <cmath>
#include <cstdio>

#include "memory_rate.cuh"
#include "peers.cuh"
#include "timer.h"

namespace jaxreduce::gpu {
namespace {

constexpr int64_t kSizes[] = {4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20};
constexpr int64_t kMaxBytes = 64 << 20;
constexpr Data kData{.seed = 1, .integers = true};  // the peers don't all sum in rank order

int CallsFor(int64_t bytes) { return bytes <= 1 << 20 ? 200 : 40; }

double Ours(Rig& rig, Collective c, const char* machine = "nvlink") {
  c.method = Planned(c.traits().target, rig.ranks(), c.bytes(), machine);
  return CheckedMicroseconds(rig, c, kData, CallsFor(c.bytes()),
                             [&](int rank) { rig.Run(rank, c); });
}

void Summarize(const char* peers, const std::vector<double>& speedups) {
  double log_sum = 0;
  for (double speedup : speedups) log_sum += std::log(speedup);
  std::printf("%s: geometric mean %.3fx, least %.3fx\n", peers, std::exp(log_sum / speedups.size()),
              std::ranges::min(speedups));
}

struct Speedups {
  std::vector<double> over_all, over_staging, when_staging;
};

template <int kRanks>
void AgainstPeers(Speedups& speedups) {
  Rig rig(kRanks, kMaxBytes), staging(kRanks, kMaxBytes, {.allows_direct = false});
  Vllm<kRanks> vllm(rig, kMaxBytes);
  TensorRtLlm<kRanks> tensorrt(rig);
  for (int64_t bytes : kSizes) {
    const Collective collective{Dtype::kBFloat16, bytes / 2};
    auto time = [&](auto enqueue) {
      return CheckedMicroseconds(rig, collective, kData, CallsFor(bytes), enqueue);
    };
    const double ours = Ours(rig, collective), ours_staged = Ours(staging, collective, "processes");
    double staged = INFINITY, registered = INFINITY, lamport = NAN;
    for (int stages : {1, 2}) {
      staged = std::fmin(staged, time([&](int rank) {
                           vllm.Stage(rank, bytes);
                           vllm.Run(rank, bytes, stages);
                         }));
      registered = std::fmin(registered, time([&](int rank) { vllm.Run(rank, bytes, stages); }));
    }
    if (bytes <= tensorrt.kMaxBytes) lamport = time([&](int rank) { tensorrt.Run(rank, bytes); });
    const double best_staging = std::fmin(staged, lamport);
    speedups.over_all.push_back(std::fmin(best_staging, registered) / ours);
    speedups.over_staging.push_back(best_staging / ours);
    speedups.when_staging.push_back(best_staging / ours_staged);
    std::printf("%5d %8ld %9.2f %9.2f %9.2f %10.2f %12.2f %7.2fx\n", kRanks, bytes >> 10, ours,
                ours_staged, staged, registered, lamport, speedups.over_all.back());
  }
}

// The limit is the time to read every rank's operand and write every rank's result at that rate.
void AgainstTheLimit(int ranks, double rate) {
  Rig rig(ranks, kMaxBytes);
  for (int64_t bytes : kSizes) {
    std::printf("%5d %8ld", ranks, bytes >> 10);
    for (Operation operation : kOperations) {
      const Collective c{.dtype = Dtype::kBFloat16, .count = bytes / 2, .operation = operation};
      const double time = Ours(rig, c);
      const double limit = 2.0 * ranks * (c.operand_count(ranks) + c.result_count(ranks)) / rate;
      std::printf(" %10.2f %4.0f%%", time, 100 * limit / time);
    }
    std::printf("\n");
  }
}

// A kernel that hides the link's latency reaches the same rate at every large size.
void ThroughHostMemory(int ranks) {
  Rig rig(ranks, kMaxBytes, {.transport = &HostTransport()});
  for (int64_t bytes : kSizes) {
    const Collective collective{Dtype::kBFloat16, bytes / 2,
                                Planned("jaxreduce_all_reduce", ranks, bytes, "host")};
    const double time = CheckedMicroseconds(
        rig, collective, kData, bytes < 1 << 20 ? 50 : 2,
        [&](int rank) { rig.Run(rank, collective); }, 3);
    const bool one_shot = collective.method.algorithm == Algorithm::kOneShot;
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
  std::printf("ranks      KiB jaxreduce    staged      vLLM registered TensorRT-LLM  speedup\n");
  Speedups speedups;
  AgainstPeers<2>(speedups);
  AgainstPeers<4>(speedups);
  AgainstPeers<8>(speedups);
  Summarize("over the best of all peers", speedups.over_all);
  Summarize("over the best peer that stages", speedups.over_staging);
  Summarize("the same when we stage too", speedups.when_staging);

  const double rate = MemoryRate();
  std::printf("\nShares of the memory's limit, which is %.0f GB/s\n", rate / 1e3);
  std::printf("ranks      KiB       all-reduce   reduce-scatter       all-gather\n");
  for (int ranks : {2, 4, 8}) AgainstTheLimit(ranks, rate);

  std::printf("\nWorkspaces in pinned host memory\n");
  std::printf("ranks      KiB  algorithm  jaxreduce GB/s each way\n");
  for (int ranks : {2, 4, 8}) ThroughHostMemory(ranks);
}
