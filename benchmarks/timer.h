// The one timer for every side of a CUDA benchmark.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>

#include "plans.h"
#include "rig.h"

namespace jaxreduce::gpu {

inline void PrintConditions(const char* unit = "microseconds") {
  cudaDeviceProp gpu;
  Check(cudaGetDeviceProperties(&gpu, 0), "can't find a GPU");
  std::printf("%s, shared by all ranks; bfloat16; %s per call\n", gpu.name, unit);
}

inline double Median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

// Each rank replays a graph of `calls` times enqueue(rank). Returns the median of the replays, in
// microseconds per call, on the host's clock from the first launch until every rank is done.
template <class Enqueue>
double Microseconds(Rig& rig, int calls, Enqueue enqueue, int replays = 9) {
  std::vector<cudaGraphExec_t> graphs(rig.ranks());
  for (int rank = 0; rank < rig.ranks(); ++rank) {
    cudaGraph_t graph;
    Check(cudaStreamBeginCapture(rig.stream(rank), cudaStreamCaptureModeRelaxed), "can't capture");
    for (int call = 0; call < calls; ++call) enqueue(rank);
    Check(cudaStreamEndCapture(rig.stream(rank), &graph), "can't capture");
    Check(cudaGraphInstantiate(&graphs[rank], graph), "can't make a graph");
    Check(cudaGraphUpload(graphs[rank], rig.stream(rank)), "can't upload a graph");
    cudaGraphDestroy(graph);
  }
  Check(cudaDeviceSynchronize(), "a kernel failed");

  std::vector<double> times(replays);
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    for (int rank = 0; rank < rig.ranks(); ++rank) {
      Check(cudaGraphLaunch(graphs[rank], rig.stream(rank)), "can't launch a graph");
    }
    Check(cudaDeviceSynchronize(), "a kernel failed");
    time =
        std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }
  for (cudaGraphExec_t graph : graphs) cudaGraphExecDestroy(graph);
  return Median(times) / calls;
}

// The same, after which every value on every rank must be right.
template <class Enqueue>
double CheckedMicroseconds(Rig& rig, const Collective& collective, Data data, int calls,
                           Enqueue enqueue, int replays = 9) {
  for (int rank = 0; rank < rig.ranks(); ++rank) rig.Fill(rank, collective, data);
  const double time = Microseconds(rig, calls, enqueue, replays);
  for (int rank = 0; rank < rig.ranks(); ++rank) rig.Verify(rank, collective, data);
  const Tally tally = rig.TakeTally();
  rig.comm().ThrowIfFailed();
  if (tally.wrong + tally.nans) throw Error(tally.wrong + tally.nans, " values are wrong");
  return time;
}

}  // namespace jaxreduce::gpu
