// A stress of the CPU back end without XLA, for the sanitizers: its rendezvous, jobs and kernels.
// Also the arithmetic by which a GEMM and a collective wait for each other.
#include <future>
#include <memory>
#include <numeric>
#include <random>
#include <thread>

#include "core/partition.h"
#include "cpu/collectives.h"
#include "cpu/rendezvous.h"
#include "gpu/collectives/runs.h"
#include "gpu/gemm/gemm.h"
#include "runner.h"

namespace jaxreduce::cpu {
namespace {

using namespace std::chrono_literals;
using Bytes = std::vector<std::byte>;

// One rank's part in one call.
struct Part : Arrival {
  void Fail(const std::exception& error) override {
    offer.set_exception(std::make_exception_ptr(Error(error.what())));
  }

  Bytes input, output;
  std::promise<std::shared_ptr<Job>> offer;
  std::future<std::shared_ptr<Job>> job = offer.get_future();
};

// Each rank's values are small integers, so that every format holds their sums. Every block has a
// -8 and nothing larger, so that Q8, Q6 and Q4 hold them too.
float Input(int rank, int64_t i) { return i % 32 == 0 ? -8 : (i * 7 + rank * 3) % 15 - 7; }

float Output(const Collective& c, int ranks, int rank, int64_t i) {
  const int64_t chunk = c.count / ranks;
  if (c.operation == Operation::kAllGather) return Input(i / chunk, i % chunk);
  if (c.operation == Operation::kReduceScatter) i += rank * chunk;
  float sum = 0;
  for (int from = 0; from < ranks; ++from) sum += Input(from, i);
  return sum;
}

Bytes Tabulate(Dtype dtype, int64_t count, auto value) {
  Bytes bytes(count * SizeOf(dtype));
  WithFormat(dtype, [&]<class Format>(Format) {
    auto* values = reinterpret_cast<typename Format::Bits*>(bytes.data());
    for (int64_t i = 0; i < count; ++i) values[i] = Format::Round(value(i));
  });
  return bytes;
}

Collective RandomCollective(std::mt19937& random, int ranks) {
  Collective c{static_cast<Dtype>(random() % 3), 0, {static_cast<Algorithm>(random() % 2)}};
  c.operation = static_cast<Operation>(random() % 3);
  // An all-reduce would quantize the sums, which is not exact.
  if (c.operation == Operation::kReduceScatter && random() % 2) {
    c.compression = std::array{Compression::kQ8, Compression::kQ6, Compression::kQ4}[random() % 3];
  }
  const int step = (c.compression == Compression::kNone ? 1 : 32) *
                   (c.operation == Operation::kAllReduce ? 1 : ranks);
  c.count = RoundUp(1 + random() % (random() % 8 ? 2'000 : 100'000), step);
  return c;
}

std::shared_ptr<Part> Join(const Collective& c, CallKey key, const Devices& devices, int rank,
                           std::chrono::nanoseconds timeout = 60s) {
  const auto own = std::make_shared<Part>();
  own->input =
      Tabulate(c.dtype, c.operand_count(devices.size()), [&](int64_t i) { return Input(rank, i); });
  own->output.resize(c.result_count(devices.size()) * SizeOf(c.dtype));
  const Arrivals all = Arrive(key, devices, rank, own, timeout);
  if (all.empty()) return own;
  Buffers buffers;
  for (const auto& arrival : all) {
    buffers.inputs.push_back(static_cast<Part&>(*arrival).input.data());
    buffers.outputs.push_back(static_cast<Part&>(*arrival).output.data());
  }
  const std::shared_ptr<Job> job = MakeJob(c, std::move(buffers));
  for (const auto& arrival : all) static_cast<Part&>(*arrival).offer.set_value(job);
  return own;
}

// All ranks make the same calls, each in an order of its own, as under XLA.
void RunRank(const Devices& devices, int rank) {
  constexpr int kRuns = 12, kSites = 4;
  const int ranks = devices.size();
  std::mt19937 same(ranks), own(devices[rank]);
  for (int run = 0; run < kRuns; ++run) {
    Collective calls[kSites];
    for (Collective& c : calls) c = RandomCollective(same, ranks);
    uint32_t sites[kSites];
    std::iota(sites, sites + kSites, 0);
    std::ranges::shuffle(sites, own);
    std::shared_ptr<Part> parts[kSites];
    for (uint32_t site : sites) {
      parts[site] = Join(calls[site], {run, site, devices.front()}, devices, rank);
    }
    for (uint32_t site : sites) {
      const Collective& c = calls[site];
      Part& part = *parts[site];
      const Bytes right = Tabulate(c.dtype, part.output.size() / SizeOf(c.dtype),
                                   [&](int64_t i) { return Output(c, ranks, rank, i); });
      part.job.get()->Finish();
      Expect(part.output == right, Concat("no wrong value in run ", run, " of ", ranks, " ranks"));
    }
  }
}

// Groups of every size, all at once.
void RandomCalls() {
  OnThreads(kMaxRanks - 1, [](int group) {
    Devices devices(group + 2);
    std::iota(devices.begin(), devices.end(), group * kMaxRanks);
    OnThreads(devices.size(), [&](int rank) { RunRank(devices, rank); });
  });
  ThrowIfAnyGroupFailed();
}

// A thread that finds no slice left still has to wait for the one that another is in.
void JobWaitsForASlowSlice() {
  std::atomic<bool> done = false;
  Job job(1, [&](int64_t) {
    std::this_thread::sleep_for(200ms);
    done = true;
  });
  OnThreads(4, [&](int) {
    job.Finish();
    Expect(done, "a finished slice");
  });
}

constexpr Collective kSmall{Dtype::kFloat32, 64};

void PeerNeverCalls() {
  const Devices devices = {100, 101, 102};
  const std::string blame = "rank 2 (device 102) did not arrive";
  const std::shared_ptr<Part> parts[] = {Join(kSmall, {0, 0, 100}, devices, 0, 300ms),
                                         Join(kSmall, {0, 0, 100}, devices, 1, 300ms)};
  OnThreads(2, [&](int rank) { ExpectError([&] { parts[rank]->job.get(); }, blame); });
  ExpectError([&] { Join(kSmall, {1, 0, 100}, devices, 2); }, blame);
  ExpectError(ThrowIfAnyGroupFailed, blame);
}

void PeerInADifferentCall() {
  const Devices devices = {110, 111};
  const std::shared_ptr<Part> parts[] = {Join(kSmall, {0, 0, 110}, devices, 0, 300ms),
                                         Join(kSmall, {0, 1, 110}, devices, 1, 300ms)};
  OnThreads(2, [&](int rank) { ExpectError([&] { parts[rank]->job.get(); }, "a different call"); });
}

void CheckSchedule(const TileScheduler& s) {
  std::vector<int> visits(s.rows * s.columns), items_for_place(s.chunk_rows());
  for (int item = 0; item < s.items(); ++item) {
    for (int half : {0, 1}) {
      const auto [row, column] = s.At(item, half);
      if (row == s.rows) continue;
      ++visits.at(row * s.columns + column);
      items_for_place.at(s.PlaceOf(row)) = item + 1;
    }
  }
  Expect(std::ranges::count(visits, 1) == std::ssize(visits), "one visit to each tile");
  std::vector<int> places(s.chunks);
  for (int row = 0; row < s.rows; ++row) {
    Expect(s.PlaceOf(row) == places.at(s.ChunkOf(row))++, "a chunk's rows in order");
  }
  for (int place = 0; s.order == RowOrder::kInterleaved && place < s.chunk_rows(); ++place) {
    const int spare = s.ItemsFor(place + 1) - items_for_place[place];
    Expect(0 <= spare && spare < s.band, "a sum to wait for the band of its rows, and no longer");
  }
}

void TileSchedules() {
  for (int chunks : {1, 2, 3, 8}) {
    for (auto [run, runs] : {std::pair{1, 1}, {1, 5}, {3, 1}, {2, 3}, {7, 4}}) {
      for (auto [columns, band] : {std::pair{1, 1}, {3, 2}, {2, 5}}) {
        const int rows = chunks * run * runs;
        CheckSchedule({RowOrder::kInterleaved, rows, columns, band, 0, chunks, run});
        for (int first = 0; chunks > 1 && first < chunks; ++first) {
          CheckSchedule({RowOrder::kOwnFirst, rows, columns, band, first, chunks, run});
        }
      }
    }
  }
}

void GemmWaitsForItsRows() {
  for (auto [row_units, item_units] : {std::pair{128, 32}, {128, 96}, {512, 4000}, {1 << 28, 64}}) {
    const gpu::sm90::Gathering gathering{.row_units = row_units, .item_units = item_units};
    for (int place = 0; place < 40; ++place) {
      const int64_t spare = gathering.ItemsFor(place) * item_units - (place + 1L) * row_units;
      Expect(0 <= spare && spare < item_units, "the fewest items that hold the rows");
    }
  }
}

void RunsDivideExactly() {
  for (int64_t run : {2L, 3L, 4L, 7L, 96L, 641L, 65'537L, 1'000'003L, (1L << 31) - 1}) {
    const int64_t runs = UINT32_MAX / run, pitch = 2 * run + 1;
    const gpu::Runs where(runs * run, run, pitch);
    for (int64_t i : {0L, 1L, runs / 3, runs / 2, runs - 1}) {
      for (int64_t within : {0L, 1L, run - 1}) {
        Expect(where(i * run + within) == i * pitch + within, Concat("runs of ", run));
      }
    }
  }
}

}  // namespace
}  // namespace jaxreduce::cpu

int main(int argc, char** argv) {
  using namespace jaxreduce::cpu;
  return jaxreduce::RunTests(argc, argv,
                             {{"random_calls", RandomCalls},
                              {"job_waits_for_a_slow_slice", JobWaitsForASlowSlice},
                              {"peer_never_calls", PeerNeverCalls},
                              {"peer_in_a_different_call", PeerInADifferentCall},
                              {"tile_schedules", TileSchedules},
                              {"gemm_waits_for_its_rows", GemmWaitsForItsRows},
                              {"runs_divide_exactly", RunsDivideExactly}});
}
