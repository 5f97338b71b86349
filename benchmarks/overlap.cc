// How much of its collective a collective matmul hides: 4 ranks on one GPU, through host memory.
#include <cstdio>
#include <cstring>

#include "gpu/fused/collective_matmul.h"
#include "timer.h"

namespace jaxreduce::gpu {
namespace {

constexpr int kRanks = 4;
constexpr int kTurns = 9;

Memory Random(int64_t count, int rank, uint32_t seed) {
  Memory memory = Allocate(2 * count, Placement::kDevice, "a matrix");
  Generate(Dtype::kBFloat16, {seed}, rank, count, memory.get(), nullptr);
  return memory;
}

std::vector<std::byte> Take(void* buffer, int64_t bytes) {
  std::vector<std::byte> copy(bytes);
  Check(cudaMemcpy(copy.data(), buffer, bytes, cudaMemcpyDefault), "can't read a result");
  Fill(buffer, 0, bytes);
  return copy;
}

void Measure(Operation operation, int m, int k, int n) {
  const bool gathers = operation == Operation::kAllGather;
  const Collective collective{
      .dtype = Dtype::kBFloat16, .count = int64_t{m} * (gathers ? k : n), .operation = operation};
  const int64_t chunk = collective.count / kRanks;
  Rig rig(kRanks, kVectorBytes, {.transport = &kPinnedHost});
  std::vector<Memory> a, b, d, chunks, counts;
  for (int rank = 0; rank < kRanks; ++rank) {
    a.push_back(Random(int64_t{m} * k, rank, 1));
    b.push_back(Random(int64_t{k} * n, rank, 2));
    d.push_back(Random(int64_t{m} * n, rank, 3));
    chunks.push_back(Random(chunk, rank, 4));
    counts.push_back(Allocate(4 * kMaxProgressCounts, Placement::kDevice, "counts"));
  }
  auto product = [&](int r) {
    return GemmArgs{Dtype::kBFloat16, m, n, k, false, a[r].get(), b[r].get(), d[r].get()};
  };
  // Apart, each kernel has all of the rank's SMs.
  auto multiply = [&](int r) {
    LaunchGemm(PlanMatmul(product(r), rig.shape().sms), rig.stream(r));
  };
  auto move = [&](int r) {
    gathers ? rig.Run(r, collective, chunks[r].get(), a[r].get())
            : rig.Run(r, collective, d[r].get(), chunks[r].get());
  };
  auto in_turn = [&](int r) { gathers ? (move(r), multiply(r)) : (multiply(r), move(r)); };
  auto overlapped = [&](int r) {
    const DeviceComm device_comm = rig.comm().DeviceCommOf(r, 1, rig.timeout);
    auto* words = reinterpret_cast<uint32_t*>(counts[r].get());
    gathers ? LaunchAllGatherMatmul(rig.shape(), device_comm, product(r), chunks[r].get(), words,
                                    rig.stream(r))
            : LaunchMatmulReduceScatter(rig.shape(), device_comm, product(r), Compression::kNone,
                                        chunks[r].get(), words, rig.stream(r));
  };
  auto time = [&](auto enqueue) { return Microseconds(rig, 1, enqueue, 3) / 1e3; };
  auto take_results = [&] {
    std::vector<std::vector<std::byte>> results;
    for (int r = 0; r < kRanks; ++r) {
      results.push_back(gathers ? Take(d[r].get(), 2 * int64_t{m} * n)
                                : Take(chunks[r].get(), 2 * chunk));
      Fill(gathers ? a[r].get() : d[r].get(), 0, collective.bytes());
    }
    return results;
  };

  time(in_turn);
  const auto expected = take_results();
  Microseconds(rig, 1, overlapped, 1);  // once, over zeros: a second run could live off the first
  if (take_results() != expected) throw Error("the overlapped result differs");

  // The sides take turns, because the GPU's clock follows its recent load.
  std::vector<double> samples[4];
  for (int turn = 0; turn < kTurns; ++turn) {
    samples[0].push_back(time(move));
    samples[1].push_back(time(multiply));
    samples[2].push_back(time(in_turn));
    samples[3].push_back(time(overlapped));
  }
  const double link = Median(samples[0]), alone = Median(samples[1]), apart = Median(samples[2]),
               together = Median(samples[3]);
  rig.comm().ThrowIfFailed();
  std::printf("%-19s %5d %5d %5d %10.2f %7.2f %7.2f %10.2f %6.0f%%\n",
              gathers ? "all_gather_matmul" : "matmul_psum_scatter", m, k, n, link, alone, apart,
              together, 100 * (apart - together) / link);
}

}  // namespace
}  // namespace jaxreduce::gpu

int main() {
  using namespace jaxreduce;
  using namespace jaxreduce::gpu;
  ConfigureDriver();
  if (!IsSm90(0)) throw Error("this GPU is not sm_90");
  PrintConditions("milliseconds");
  std::printf(
      "                        M     K     N collective product in turn overlapped hidden\n");
  Measure(Operation::kAllGather, 8192, 4096, 28672);
  Measure(Operation::kReduceScatter, 16384, 28672, 4096);
}
