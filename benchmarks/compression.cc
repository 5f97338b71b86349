// The codecs, and reduce-scatter plus all-gather, beside our uncompressed two-shot. The ranks share
// one GPU.
#include <cstdio>

#include "timer.h"

namespace jaxreduce::gpu {
namespace {

constexpr int64_t kMaxBytes = 64 << 20;
constexpr Data kData{1};

void Table(const char* title, const Transport& transport, int calls, int replays) {
  const Method staged{.over_pcie = !transport.in_gpu_memory()};
  std::printf("\n%s\n", title);
  std::printf("ranks MiB  two-shot |");
  for (Compression codec : kCodecs) std::printf(" %9s speedup", TraitsOf(codec).name);
  std::printf(" | scatter+gather  ratio\n");
  for (int ranks : {2, 4, 8}) {
    Rig rig(ranks, kMaxBytes, {.transport = &transport});
    for (int64_t bytes : {kMaxBytes / 4, kMaxBytes}) {
      auto time = [&](Compression compression, Operation operation) {
        const Collective c{Dtype::kBFloat16, bytes / 2, staged, compression, operation};
        return CheckedMicroseconds(
            rig, c, kData, calls, [&](int rank) { rig.Run(rank, c); }, replays);
      };
      const double plain = time(Compression::kNone, Operation::kAllReduce);
      std::printf("%5d %3ld %9.1f |", ranks, bytes >> 20, plain);
      for (Compression compression : kCodecs) {
        const double compressed = time(compression, Operation::kAllReduce);
        std::printf(" %9.1f %6.2fx", compressed, plain / compressed);
      }

      // The gather reads what the scatter wrote, and the two together give the all-reduce.
      const Collective whole{Dtype::kBFloat16, bytes / 2, staged};
      Collective scatter = whole, gather = whole;
      scatter.operation = Operation::kReduceScatter;
      gather.operation = Operation::kAllGather;
      std::vector<Memory> chunks;
      for (int rank = 0; rank < ranks; ++rank) {
        chunks.push_back(Allocate(bytes / ranks, Placement::kDevice, "a chunk"));
      }
      const double apart = CheckedMicroseconds(
          rig, whole, kData, calls,
          [&](int rank) {
            rig.Run(rank, scatter, rig.input(rank), chunks[rank].get());
            rig.Run(rank, gather, chunks[rank].get(), rig.output(rank));
          },
          replays);
      std::printf(" | %14.1f %5.2fx\n", apart, apart / plain);
    }
  }
}

}  // namespace
}  // namespace jaxreduce::gpu

int main() {
  using namespace jaxreduce::gpu;
  ConfigureDriver();
  PrintConditions();
  Table("Workspaces in device memory", PeerTransport(), 20, 9);
  Table("Workspaces in pinned host memory", HostTransport(), 2, 3);
}
