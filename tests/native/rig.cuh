// A group whose ranks are streams of one GPU, without JAX. For protocol tests and benchmarks.
#pragma once

#include <cuda_runtime.h>

#include <chrono>
#include <cstdlib>
#include <numeric>
#include <vector>

#include "gpu/launch.h"

namespace jaxreduce::gpu {

// Call first in main. Ranks that share a hardware queue, or wait behind the loading of a kernel,
// would wait for each other for ever.
inline void ConfigureDriver() {
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
  setenv("CUDA_MODULE_LOADING", "EAGER", 1);
}

// A rank's input is a function of a seed, so that any thread can work out the right sum.
struct Data {
  uint32_t seed;
  bool integers = false;  // whose sum is exact in any order

  __device__ float At(int rank, int64_t i) const {
    uint64_t hash = (i * 8 + rank + (uint64_t{seed} << 40) + 1) * 0x9e3779b97f4a7c15;
    hash = (hash ^ hash >> 29) * 0xbf58476d1ce4e5b9;
    const auto bits = static_cast<int32_t>(hash >> 32);
    return integers ? bits >> 27 : bits * 0x1p-29f;
  }
};

__device__ inline int64_t FirstIndex() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ inline int64_t IndexStride() { return gridDim.x * blockDim.x; }

template <class Format>
__global__ void Generate(Data data, int rank, int64_t count, void* input) {
  for (int64_t i = FirstIndex(); i < count; i += IndexStride()) {
    static_cast<typename Format::Bits*>(input)[i] = Format::Round(data.At(rank, i));
  }
}

struct Tally {
  unsigned long long wrong;  // numbers that are not the right one
  unsigned long long nans;
};

// Also overwrites the output, so that the next call can't pass on this one's result.
template <class Format>
__global__ void Compare(Data data, int ranks, int64_t count, void* output, Tally* tally) {
  for (int64_t i = FirstIndex(); i < count; i += IndexStride()) {
    float sum = kEmptySum;
    for (int rank = 0; rank < ranks; ++rank) sum += Format::Widen(Format::Round(data.At(rank, i)));
    auto& bits = static_cast<typename Format::Bits*>(output)[i];
    if (bits != Format::Round(sum))
      atomicAdd(isnan(Format::Widen(bits)) ? &tally->nans : &tally->wrong, 1);
    bits = Format::Round(999);
  }
}

class Rig {
 public:
  Rig(int ranks, int64_t max_bytes, const GroupOptions& options = {})
      : group_(Ordinals(ranks), std::vector(ranks, Member{0, ranks}), options),
        tally_(Allocate(sizeof(Tally), Placement::kDevice, "a tally")),
        streams_(ranks) {
    LoadKernels(group_);
    for (cudaStream_t& stream : streams_) {
      Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "can't make a stream");
      inputs_.push_back(Allocate(max_bytes, Placement::kDevice, "an input"));
      outputs_.push_back(Allocate(max_bytes, Placement::kDevice, "an output"));
    }
  }

  ~Rig() {
    for (cudaStream_t stream : streams_) cudaStreamDestroy(stream);
  }

  Group& group() { return group_; }
  int ranks() const { return group_.ranks(); }
  cudaStream_t stream(int rank) const { return streams_[rank]; }
  void* input(int rank) const { return inputs_[rank].get(); }
  void* output(int rank) const { return outputs_[rank].get(); }

  // These enqueue on the rank's stream.
  void Fill(int rank, const Collective& c, Data data) {
    WithFormat(c.dtype, [&]<class Format>(Format) {
      Generate<Format><<<16, 256, 0, stream(rank)>>>(data, rank, c.count, input(rank));
    });
  }

  void Run(int rank, const Collective& c, uint32_t tag = 1) {
    Run(rank, c, MakePlan(c, group_), tag);
  }

  void Run(int rank, const Collective& c, const Plan& plan, uint32_t tag = 1) {
    Launch(c, plan, group_.EndpointOf(rank, tag, timeout), input(rank), output(rank), stream(rank));
  }

  void Verify(int rank, const Collective& c, Data data) {
    WithFormat(c.dtype, [&]<class Format>(Format) {
      Compare<Format><<<16, 256, 0, stream(rank)>>>(data, ranks(), c.count, output(rank),
                                                    reinterpret_cast<Tally*>(tally_.get()));
    });
  }

  // Waits for all ranks, and returns what Verify has found since the last time.
  Tally TakeTally() {
    Check(cudaDeviceSynchronize(), "a kernel failed");
    Tally tally;
    Check(cudaMemcpy(&tally, tally_.get(), sizeof(tally), cudaMemcpyDefault), "can't read a tally");
    gpu::Fill(tally_.get(), 0, sizeof(tally));
    return tally;
  }

  std::chrono::nanoseconds timeout = std::chrono::seconds(5);

 private:
  static Devices Ordinals(int ranks) {
    Devices devices(ranks);
    std::iota(devices.begin(), devices.end(), 0);
    return devices;
  }

  Group group_;
  Memory tally_;
  std::vector<cudaStream_t> streams_;
  std::vector<Memory> inputs_, outputs_;
};

}  // namespace jaxreduce::gpu
