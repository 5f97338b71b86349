// How much of its collective a collective matmul hides, with 4 ranks on one GPU, and what a
// neighbouring kernel costs a matmul.
#include <cstdio>
#include <cstring>
#include <thread>

#include "gpu/fused/collective_matmul.h"
#include "timer.h"

namespace jaxreduce::gpu {
namespace {

constexpr int kRanks = 4;
constexpr int kRuns = 5, kTurns = 7;

// A GPU that multiplies without a pause lowers its clock, by an amount that keeps changing.
void Rest() { std::this_thread::sleep_for(std::chrono::milliseconds(60)); }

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

// As in a collective matmul, the clusters claim their tiles from a word of scratch memory.
void MultiplyByClaims(sm90::Gemm gemm, const Memory& scratch, Stream stream) {
  gemm.claims = reinterpret_cast<uint32_t*>(scratch.get());
  LaunchSetWord(gemm.claims, 0, stream);
  LaunchGemm(gemm, stream);
}

void Measure(const char* link_name, const CommunicatorOptions& link, Operation operation, int m,
             int k, int n) {
  const bool gathers = operation == Operation::kAllGather;
  const Method method = link.transport->in_gpu_memory() ? kDirect : Method{.over_pcie = true};
  const Collective collective{.dtype = Dtype::kBFloat16,
                              .count = int64_t{m} * (gathers ? k : n),
                              .method = method,
                              .operation = operation};
  const int64_t chunk = collective.count / kRanks;
  Rig rig(kRanks, kVectorBytes, link);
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
    MultiplyByClaims(PlanMatmul(product(r), rig.shape().sms), counts[r], rig.stream(r));
  };
  auto move = [&](int r) {
    gathers ? rig.Run(r, collective, chunks[r].get(), a[r].get())
            : rig.Run(r, collective, d[r].get(), chunks[r].get());
  };
  auto in_turn = [&](int r) { gathers ? (move(r), multiply(r)) : (multiply(r), move(r)); };
  auto overlapped = [&](int r) {
    const DeviceComm device_comm = rig.comm().DeviceCommOf(r, 1, rig.timeout);
    auto* words = reinterpret_cast<uint32_t*>(counts[r].get());
    gathers ? LaunchAllGatherMatmul(rig.shape(), device_comm, product(r), {method}, chunks[r].get(),
                                    words, rig.stream(r))
            : LaunchMatmulSum(operation, rig.shape(), device_comm, product(r), {method},
                              chunks[r].get(), words, rig.stream(r));
  };
  auto time = [&](auto enqueue) {
    Rest();
    return Microseconds(rig, 1, enqueue, 1) / 1e3;
  };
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

  std::vector<double> moving, alone, apart, together, hidden;
  for (int run = 0; run < kRuns; ++run) {
    std::vector<double> samples[4];
    for (int turn = 0; turn < kTurns; ++turn) {
      samples[0].push_back(time(move));
      samples[1].push_back(time(multiply));
      samples[2].push_back(time(in_turn));
      samples[3].push_back(time(overlapped));
    }
    moving.push_back(Median(samples[0]));
    alone.push_back(Median(samples[1]));
    apart.push_back(Median(samples[2]));
    together.push_back(Median(samples[3]));
    hidden.push_back(100 * (apart.back() - together.back()) / moving.back());
  }
  rig.comm().ThrowIfFailed();
  std::printf("%-19s %-6s %10.2f %7.2f %7.2f %10.2f %5.0f%% (%.0f to %.0f)\n",
              gathers ? "all_gather_matmul" : "matmul_psum_scatter", link_name, Median(moving),
              Median(alone), Median(apart), Median(together), Median(hidden),
              std::ranges::min(hidden), std::ranges::max(hidden));
}

// As one of NCCL's would, a kernel that waits for its peer holds 16 SMs during a matmul.
void BesideANeighbour() {
  constexpr int kSize = 8192;
  const Collective sum{Dtype::kBFloat16, 8 << 20, kDirect};
  Rig neighbour(2, sum.bytes(), {}, SmCount(0) / 16), own(2, kVectorBytes);
  const Memory a = Random(kSize * kSize, 0, 1), b = Random(kSize * kSize, 0, 2),
               d = Random(kSize * kSize, 0, 3);
  const Memory scratch = Allocate(sizeof(uint32_t), Placement::kDevice, "claims");
  auto time = [&](bool has_neighbour, bool claims, int spare) {
    const sm90::Gemm gemm =
        PlanMatmul({Dtype::kBFloat16, kSize, kSize, kSize, false, a.get(), b.get(), d.get()},
                   SmShares{.spare = spare}.LeftForGemm(SmCount(0)));
    std::vector<double> times;
    for (int turn = 0; turn < kTurns; ++turn) {
      Rest();
      if (has_neighbour) neighbour.Run(0, sum);
      std::this_thread::sleep_for(std::chrono::microseconds(200));
      const auto start = std::chrono::steady_clock::now();
      claims ? MultiplyByClaims(gemm, scratch, own.stream(0)) : LaunchGemm(gemm, own.stream(0));
      Check(cudaStreamSynchronize(own.stream(0)), "a kernel failed");
      times.push_back(
          std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
              .count());
      if (has_neighbour) neighbour.Run(1, sum);
      Check(cudaDeviceSynchronize(), "a kernel failed");
    }
    return Median(times);
  };
  std::printf("\nA matmul of size %d on the whole GPU\n", kSize);
  std::printf("tiles   spare SMs   alone beside 16 blocks\n");
  for (auto [claims, spare] : {std::pair{true, 0}, {false, 0}, {false, 32}}) {
    std::printf("%-7s %9d %7.2f %16.2f\n", claims ? "claimed" : "fixed", spare,
                time(false, claims, spare), time(true, claims, spare));
  }
}

}  // namespace
}  // namespace jaxreduce::gpu

int main() {
  using namespace jaxreduce;
  using namespace jaxreduce::gpu;
  ConfigureDriver();
  if (!IsSm90(0)) throw Error("this GPU is not sm_90");
  PrintConditions("milliseconds");
  std::printf("                    link   collective product in turn overlapped hidden\n");
  const std::pair<const char*, CommunicatorOptions> links[] = {
      {"host", {.transport = &HostTransport()}}, {"direct", {}}};
  for (const auto& [name, link] : links) {
    Measure(name, link, Operation::kAllGather, 8192, 4096, 28672);
    Measure(name, link, Operation::kReduceScatter, 16384, 28672, 4096);
  }
  BesideANeighbour();
}
