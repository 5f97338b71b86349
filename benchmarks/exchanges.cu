// The bare kernels of the exchanges, beside the all-gather and the memory's limit.
#include <cstdio>
#include <vector>

#include "gpu/exchanges/exchanges.h"
#include "memory_rate.cuh"

namespace jaxreduce::gpu {
namespace {

constexpr int kRanks = 4, kSlices = 32;
constexpr int kRowBytes = 1024;  // of a ragged exchange
constexpr int64_t kSizes[] = {4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20};

// Bytes that go from one rank's input to another's output.
struct Move {
  int from, to;
  int64_t source, target, bytes;
};

std::vector<std::byte> Download(const void* buffer, int64_t offset, int64_t bytes) {
  std::vector<std::byte> copy(bytes);
  Copy(copy.data(), static_cast<const std::byte*>(buffer) + offset, bytes);
  return copy;
}

// Times launch(rank, comm), which has to make the moves.
template <class Launch>
double Checked(Rig& rig, int64_t bytes, const std::vector<Move>& moves, Launch launch) {
  for (int rank = 0; rank < kRanks; ++rank) {
    rig.Fill(rank, {Dtype::kBFloat16, bytes / 2}, {1});
    Fill(rig.output(rank), 0, kRanks * bytes);
  }
  const double time = Microseconds(rig, bytes > 1 << 20 ? 20 : 200, [&](int rank) {
    launch(rank, rig.comm().DeviceCommOf(rank, 1, rig.timeout));
  });
  rig.comm().ThrowIfFailed();
  for (auto [from, to, source, target, size] : moves) {
    if (Download(rig.input(from), source, size) != Download(rig.output(to), target, size)) {
      throw Error("the bytes from rank ", from, " to rank ", to, " are wrong");
    }
  }
  return time;
}

double AllToAll(Rig& rig, int64_t bytes) {
  const Method method = Planned("jaxreduce_all_to_all", kRanks, bytes);
  const int64_t chunk = bytes / kRanks;
  std::vector<Move> moves;
  for (int from = 0; from < kRanks; ++from) {
    for (int to = 0; to < kRanks; ++to) {
      moves.push_back({from, to, to * chunk, from * chunk, chunk});
    }
  }
  return Checked(rig, bytes, moves, [&](int rank, const DeviceComm& comm) {
    LaunchDense(DenseExchange::AllToAll({method}, chunk, kRanks, rig.input(rank), rig.output(rank)),
                rig.shape(), comm, rig.stream(rank));
  });
}

double Permute(Rig& rig, int64_t bytes) {
  const Method method = Planned("jaxreduce_collective_permute", kRanks, bytes);
  constexpr int32_t kSources[kRanks] = {3, 0, 1, 2};
  std::vector<Move> moves;
  for (int to = 0; to < kRanks; ++to) moves.push_back({kSources[to], to, 0, 0, bytes});
  return Checked(rig, bytes, moves, [&](int rank, const DeviceComm& comm) {
    LaunchDense(DenseExchange::Permutation({method}, bytes, kSources, rank, rig.input(rank),
                                           rig.output(rank)),
                rig.shape(), comm, rig.stream(rank));
  });
}

// Rank 0 gets `share_of_first` of every rank's rows, and the others get equal parts of the rest.
double Ragged(Rig& rig, int64_t bytes, double share_of_first) {
  struct Tables {
    int32_t input_offsets[kRanks * kSlices], send_sizes[kRanks * kSlices];
    int32_t output_offsets[kRanks * kSlices], recv_sizes[kRanks * kSlices];
  } tables[kRanks];
  const int32_t rows = bytes / kRowBytes, first = rows * share_of_first;
  auto start = [&](int entry) {
    return entry < kSlices ? first * entry / kSlices
                           : first + (rows - first) * (entry - kSlices) / ((kRanks - 1) * kSlices);
  };
  std::vector<Move> moves;
  int32_t filled[kRanks] = {};
  for (int from = 0; from < kRanks; ++from) {
    for (int entry = 0; entry < kRanks * kSlices; ++entry) {
      const int to = entry / kSlices, size = start(entry + 1) - start(entry);
      tables[from].input_offsets[entry] = start(entry);
      tables[from].output_offsets[entry] = filled[to];
      tables[from].send_sizes[entry] = tables[to].recv_sizes[from * kSlices + entry % kSlices] =
          size;
      moves.push_back(
          {from, to, start(entry) * kRowBytes, filled[to] * kRowBytes, size * kRowBytes});
      filled[to] += size;
    }
  }
  const Memory on_gpu = Allocate(sizeof(tables), Placement::kDevice, "tables");
  Copy(on_gpu.get(), tables, sizeof(tables));
  return Checked(rig, bytes, moves, [&](int rank, const DeviceComm& comm) {
    const Tables* t = reinterpret_cast<const Tables*>(on_gpu.get()) + rank;
    LaunchRagged({{kDirect},
                  kRowBytes,
                  rows,
                  kRanks * rows,
                  kSlices,
                  static_cast<std::byte*>(rig.input(rank)),
                  static_cast<std::byte*>(rig.output(rank)),
                  {t->input_offsets},
                  {t->send_sizes},
                  {t->output_offsets},
                  {t->recv_sizes}},
                 rig.shape(), comm, rig.stream(rank));
  });
}

}  // namespace
}  // namespace jaxreduce::gpu

int main() {
  using namespace jaxreduce;
  using namespace jaxreduce::gpu;
  ConfigureDriver();
  PrintConditions();
  const double rate = MemoryRate();
  std::printf("%d ranks. The memory's limit is %.0f GB/s.\n", kRanks, rate / 1e3);
  std::printf(
      "     KiB all-gather       all-to-all          permute           ragged    ragged, skewed\n");
  for (int64_t bytes : kSizes) {
    Rig rig(kRanks, kRanks * bytes);
    const Collective gather{.dtype = Dtype::kBFloat16,
                            .count = bytes / 2,
                            .method = Planned("jaxreduce_all_gather", kRanks, bytes),
                            .operation = Operation::kAllGather};
    std::printf("%8ld %10.2f", bytes >> 10,
                CheckedMicroseconds(rig, gather, {1}, bytes > 1 << 20 ? 20 : 200,
                                    [&](int rank) { rig.Run(rank, gather); }));
    for (double time : {AllToAll(rig, bytes), Permute(rig, bytes), Ragged(rig, bytes, 0.25),
                        Ragged(rig, bytes, 0.5)}) {
      std::printf(" %10.2f %4.0f%%", time, 100 * 2 * kRanks * bytes / rate / time);
    }
    std::printf("\n");
  }
}
