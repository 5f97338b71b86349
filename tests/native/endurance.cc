// endurance [CALLS]: checked calls of every protocol and fused sums, mixed in CUDA graphs, on
// kernels that stall at random. Groups of several sizes share the GPU and run at the same time.
#include <cstdio>
#include <cstdlib>
#include <list>
#include <set>

#include "fused_sums.h"
#include "random_calls.h"

namespace jaxreduce::gpu {
namespace {

// A small group is faster, so it replays its graphs more often between two checks.
struct GroupShape {
  int ranks, replays;
};
constexpr GroupShape kGroups[] = {{2, 3}, {3, 2}, {4, 2}, {8, 1}};
constexpr int kMostReplays = 3;
constexpr int kAllRanks = 17;
constexpr int kCallsInAGraph = 1001;  // odd, so that the next replay finds the other buffers
constexpr int kCallsForAFusedSum = 12;
constexpr int64_t kMaxBytes = 1 << 20;

// These streams are made before any other, so that no two ranks share one of the GPU's 32 queues.
std::vector<Stream> FirstStreams() {
  std::vector<Stream> streams(kAllRanks);
  for (Stream& stream : streams) {
    Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "can't make a stream");
  }
  return streams;
}

class Group {
 public:
  // It replays its graphs on `streams`, which has one for each rank.
  Group(GroupShape shape, const Stream* streams)
      : rig_(shape.ranks, kMaxBytes, {}, kAllRanks),
        trips_(rig_, kMaxBytes),
        fused_(rig_),
        graphs_(shape.ranks),
        streams_(streams),
        replays_(shape.replays) {
    rig_.timeout = std::chrono::seconds(20);
    for (int rank = 0; rank < shape.ranks; ++rank) Record(rank);
  }

  // Returns the number of calls that it has started.
  int Replay(int turn) {
    if (turn >= replays_) return 0;
    for (int rank = 0; rank < rig_.ranks(); ++rank) {
      Check(cudaGraphLaunch(graphs_[rank], streams_[rank]), "can't launch a graph");
    }
    return kCallsInAGraph;
  }

  void ThrowIfWrong() {
    const Tally tally = rig_.TakeTally();
    rig_.comm().ThrowIfFailed();
    if (tally.wrong + tally.nans == 0) return;
    throw Error(tally.wrong + tally.nans, " values are wrong among ", rig_.ranks(),
                " ranks, as in call ", tally.seed,
                fused_calls_.contains(tally.seed) ? ", a fused sum" : ", a collective");
  }

  static inline std::set<CollectiveKernel> kernels;

 private:
  void Record(int rank) {
    const Stream stream = rig_.stream(rank);
    std::mt19937 random(rig_.ranks());
    Check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "can't capture");
    for (int call = 0; call < kCallsInAGraph; ++call) {
      if (random() % kCallsForAFusedSum == 0) {
        fused_.Run(rank, FusedForm::Random(random, rig_.shape()), call);
        fused_calls_.insert(call);
        continue;
      }
      const RandomCall drawn(random, rig_.shape(), kMaxBytes);
      kernels.insert(MakePlan(drawn.collective, rig_.shape()).kernel);
      drawn.Run(rig_, trips_, rank, call);
    }
    cudaGraph_t graph;
    Check(cudaStreamEndCapture(stream, &graph), "can't capture");
    Check(cudaGraphInstantiate(&graphs_[rank], graph), "can't make a graph");
    Check(cudaGraphUpload(graphs_[rank], streams_[rank]), "can't upload a graph");
    Check(cudaDeviceSynchronize(), "can't upload a graph");
  }

  Rig rig_;
  RoundTrips trips_;
  FusedSums fused_;
  std::set<int> fused_calls_;
  std::vector<cudaGraphExec_t> graphs_;
  const Stream* streams_;
  int replays_;
};

}  // namespace
}  // namespace jaxreduce::gpu

int main(int argc, char** argv) {
  using namespace jaxreduce::gpu;
  ConfigureDriver();
  const int64_t wanted = argc > 1 ? std::atoll(argv[1]) : 10'000'000;
  std::list<Group> groups;
  const std::vector<Stream> streams = FirstStreams();
  for (int first = 0; GroupShape shape : kGroups) {
    groups.emplace_back(shape, &streams[first]);
    first += shape.ranks;
  }
  constexpr int64_t kCallsInAReport = 1'000'000;
  for (int64_t made = 0; made < wanted;) {
    const int64_t goal = std::min(wanted, made + kCallsInAReport);
    while (made < goal) {
      for (int turn = 0; turn < kMostReplays; ++turn) {
        for (Group& group : groups) made += group.Replay(turn);
      }
      for (Group& group : groups) group.ThrowIfWrong();
    }
    std::printf("No wrong bit in %ld calls of %zu kernels.\n", made, Group::kernels.size());
    std::fflush(stdout);
  }
}
