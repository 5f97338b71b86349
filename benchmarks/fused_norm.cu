// Our all-reduce with residual, RMSNorm and per-token FP8, beside TensorRT-LLM's fused kernel.
#include <cmath>
#include <cstdio>

#include "gpu/fused/all_reduce_rms_norm.h"
#include "peers.cuh"
#include "timer.h"

namespace jaxreduce::gpu {
namespace {

constexpr int64_t kMaxValues = 32 * 8192;
constexpr Data kData{.seed = 1, .integers = true};  // the peer doesn't sum in rank order
// The peer has a thread for each vector, on any SM. More of them don't fit on one GPU together.
constexpr int64_t kMostPeerThreads = 64 << 10;

// Also clears the codes, so that the other side can't pass on them.
std::vector<float> TakeNormed(const Norm& norm, const NormBuffers& buffers) {
  std::vector<__nv_fp8_e4m3> codes(norm.rows * norm.width);
  std::vector<float> scales(norm.rows), values(codes.size());
  Check(cudaMemcpy(codes.data(), buffers.normed, codes.size(), cudaMemcpyDefault), "can't read");
  Check(cudaMemcpy(scales.data(), buffers.scales, 4 * norm.rows, cudaMemcpyDefault), "can't read");
  Fill(buffers.normed, 0, codes.size());
  for (size_t i = 0; i < codes.size(); ++i) values[i] = float(codes[i]) * scales[i / norm.width];
  return values;
}

// With a residual of zeros and weights of ones, against the totals that the timer has checked.
void CheckNormed(const Norm& norm, int ranks, const std::vector<float>& normed) {
  std::vector<double> totals(norm.width);
  for (int64_t first = 0; first < norm.rows * norm.width; first += norm.width) {
    double squares = 0;
    for (int i = 0; i < norm.width; ++i) {
      totals[i] = 0;
      for (int rank = 0; rank < ranks; ++rank) totals[i] += kData.At(rank, first + i);
      squares += totals[i] * totals[i];
    }
    for (int i = 0; i < norm.width; ++i) {
      const double right = totals[i] * norm.InverseRms(squares);
      if (!(std::abs(normed[first + i] - right) <= std::abs(right) / 14)) {  // FP8's rounding
        throw Error("a normed value is ", normed[first + i], " instead of ", right);
      }
    }
  }
}

template <int kRanks>
void AgainstPeer() {
  Rig rig(kRanks, 2 * kMaxValues);
  TensorRtLlm<kRanks> tensorrt(rig);
  Arena arena;
  NormBuffers buffers[kRanks];
  for (NormBuffers& own : buffers) {
    own = {arena.Zeros(2 * kMaxValues), arena.Copy(std::vector(8192, BFloat16::Round(1))),
           arena.Zeros(kMaxValues), arena.Zeros<float>(4 * 32)};
  }
  for (int width : {4096, 8192}) {
    for (int tokens : {1, 8, 32}) {
      const Collective sum{Dtype::kBFloat16, tokens * width,
                           Planned(Concat("norm_of_", width), kRanks, 2 * tokens * width)};
      const Norm norm{.rows = tokens, .stride = width, .width = width, .eps = 1e-6, .fp8 = true};
      auto time = [&](auto enqueue) {
        const double microseconds = CheckedMicroseconds(rig, sum, kData, 200, enqueue);
        for (const NormBuffers& own : buffers) CheckNormed(norm, kRanks, TakeNormed(norm, own));
        return microseconds;
      };
      const double ours = time([&](int rank) {
        LaunchAllReduceNorm(sum, norm, rig.shape(), rig.comm().DeviceCommOf(rank, 1, rig.timeout),
                            rig.input(rank), rig.output(rank), buffers[rank], rig.stream(rank));
      });
      const bool fits = kRanks * sum.bytes() / kVectorBytes <= kMostPeerThreads;
      const double theirs =
          fits ? time([&](int rank) { tensorrt.Run(rank, norm, buffers[rank]); }) : NAN;
      std::printf("%5d %6d %6d %9.2f %12.2f %7.2fx\n", kRanks, tokens, width, ours, theirs,
                  theirs / ours);
    }
  }
}

}  // namespace
}  // namespace jaxreduce::gpu

int main() {
  using namespace jaxreduce::gpu;
  ConfigureDriver();
  PrintConditions();
  std::printf("ranks tokens  width jaxreduce TensorRT-LLM  speedup\n");
  AgainstPeer<2>();
  AgainstPeer<4>();
  AgainstPeer<8>();
}
