#include "platform/graph_memory.h"

#include <vector>

#include "platform/check.h"

namespace jaxreduce::gpu {
namespace {

// Many small graphs, because a large one gets memory of its own.
constexpr int kGraphsPerRank = 200;
constexpr int kKernelsPerGraph = 10;

}  // namespace

void ReserveGraphMemory(int ranks_per_gpu, const std::function<void(Stream)>& enqueue) {
  auto check = [](cudaError_t status) { Check(status, "can't reserve memory for CUDA graphs"); };
  const Stream stream = SetupStream();
  cudaGraph_t graph;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  for (int i = 0; i < kKernelsPerGraph; ++i) enqueue(stream);
  check(cudaStreamEndCapture(stream, &graph));

  std::vector<cudaGraphExec_t> copies(ranks_per_gpu * kGraphsPerRank);
  for (cudaGraphExec_t& copy : copies) check(cudaGraphInstantiate(&copy, graph));
  for (cudaGraphExec_t copy : copies) check(cudaGraphLaunch(copy, stream));
  check(cudaStreamSynchronize(stream));
  for (cudaGraphExec_t copy : copies) check(cudaGraphExecDestroy(copy));
  check(cudaGraphDestroy(graph));
}

}  // namespace jaxreduce::gpu
