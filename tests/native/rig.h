// A group whose ranks are streams of one GPU, without JAX. For protocol tests and benchmarks.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <numeric>
#include <vector>

#include "gpu/collectives/control.h"
#include "gpu/collectives/launch.h"
#include "platform/check.h"

namespace jaxreduce::gpu {

#ifdef JAXREDUCE_EMULATED
inline constexpr bool kEmulated = true;
#else
inline constexpr bool kEmulated = false;
#endif

// Call first in main. Ranks that share a hardware queue, or wait behind the loading of a kernel,
// would wait for each other for ever.
inline void ConfigureDriver() {
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
  setenv("CUDA_MODULE_LOADING", "EAGER", 1);
}

// A call that is too large for the low-latency protocol takes the Simple one.
inline constexpr Method kSmall{Algorithm::kTwoShot, Protocol::kLowLatency};
inline constexpr Method kStaged{Algorithm::kTwoShot, Protocol::kSimple};
inline constexpr Method kDirect{Algorithm::kTwoShot, Protocol::kDirect};
inline constexpr Method kPairwise{Algorithm::kPairwise, Protocol::kSimple, /*over_pcie=*/true};
inline constexpr Method kChunkedMethods[] = {kSmall, kStaged, kDirect, kPairwise};
inline constexpr Method kOneShots[] = {{Algorithm::kOneShot, Protocol::kLowLatency},
                                       {Algorithm::kOneShot, Protocol::kSimple},
                                       {Algorithm::kOneShot, Protocol::kDirect}};

// A rank's input is a function of a seed, so that any thread can work out the right sum.
struct Data {
  uint32_t seed;
  bool integers = false;  // whose sum is exact in any order

  JR_INLINE float At(int rank, int64_t i) const {
    const auto bits = static_cast<int32_t>(Hash(rank, i) >> 32);
    return integers ? bits >> 27 : bits * 0x1p-29f;
  }

  // Of a kInt64. Half of the values are -2 or -1, whose bits the low-latency protocol reserves.
  JR_INLINE uint64_t WordAt(int rank, int64_t i) const {
    const uint64_t hash = Hash(rank, i);
    return hash >> 63 ? ~(hash >> 62 & 1) : hash;
  }

  JR_INLINE uint64_t Hash(int rank, int64_t i) const {
    const uint64_t hash = (i * 8 + rank + (uint64_t{seed} << 40) + 1) * 0x9e3779b97f4a7c15;
    return (hash ^ hash >> 29) * 0xbf58476d1ce4e5b9;
  }
};

// Enqueues a kernel that writes a rank's input.
void Generate(Dtype dtype, Data data, int rank, int64_t count, void* input, Stream stream);

struct Tally {
  unsigned long long wrong;  // numbers that are not the right one
  unsigned long long nans;
  uint32_t seed;  // of a call that had either
};

// Enqueues a kernel that adds a rank's errors to `tally`. It also overwrites the output, so that
// the next call cannot pass on this one's result.
void Compare(const Collective& c, Data data, int rank, int ranks, void* output, Tally* tally,
             Stream stream);

class Rig {
 public:
  Rig(int ranks, int64_t max_bytes, const CommunicatorOptions& options = {}, int ranks_on_gpu = 0)
      : comm_(Ordinals(ranks), std::vector(ranks, 0), SharedBy(std::max(ranks, ranks_on_gpu)),
              options),
        tally_(Allocate(sizeof(Tally), Placement::kDevice, "a tally")),
        streams_(ranks) {
    PrepareGpus(comm_);
    for (cudaStream_t& stream : streams_) {
      Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "can't make a stream");
      inputs_.push_back(Allocate(max_bytes, Placement::kDevice, "an input"));
      outputs_.push_back(Allocate(max_bytes, Placement::kDevice, "an output"));
    }
  }

  ~Rig() {
    for (cudaStream_t stream : streams_) cudaStreamDestroy(stream);
  }

  Communicator& comm() { return comm_; }
  const CommShape& shape() const { return comm_.shape(); }
  int ranks() const { return comm_.ranks(); }
  cudaStream_t stream(int rank) const { return streams_[rank]; }
  void* input(int rank) const { return inputs_[rank].get(); }
  void* output(int rank) const { return outputs_[rank].get(); }
  Tally* tally() const { return reinterpret_cast<Tally*>(tally_.get()); }

  void* Operand(int rank, const Collective& c) const {
    return c.in_place ? output(rank) : input(rank);
  }

  void Move(int rank, bool output, Memory to) {
    (output ? outputs_ : inputs_)[rank] = std::move(to);
  }

  // These enqueue on the rank's stream.
  void Fill(int rank, const Collective& c, Data data) {
    Generate(c.dtype, data, rank, c.count, Operand(rank, c), stream(rank));
  }

  void Run(int rank, const Collective& c, uint32_t tag = 1) {
    Run(rank, c, Operand(rank, c), output(rank), tag);
  }

  void Run(int rank, const Collective& c, const void* from, void* to, uint32_t tag = 1) {
    Launch(c, MakePlan(c, shape()), comm_.DeviceCommOf(rank, tag, timeout), from, to, stream(rank));
  }

  void Verify(int rank, const Collective& c, Data data) {
    Compare(c, data, rank, ranks(), output(rank), tally(), stream(rank));
  }

  // Waits for all ranks, and returns what Verify has found since the last time.
  Tally TakeTally() {
    Check(cudaDeviceSynchronize(), "a kernel failed");
    Tally tally;
    Check(cudaMemcpy(&tally, tally_.get(), sizeof(tally), cudaMemcpyDefault), "can't read a tally");
    gpu::Fill(tally_.get(), 0, sizeof(tally));
    return tally;
  }

  std::chrono::nanoseconds timeout = std::chrono::seconds(kEmulated ? 60 : 5);

 private:
  static Colocation SharedBy(int ranks) {
    Colocation colocation = ColocationOf({0});
    colocation.ranks_per_gpu = ranks;
    return colocation;
  }

  static Devices Ordinals(int ranks) {
    Devices devices(ranks);
    std::iota(devices.begin(), devices.end(), 0);
    return devices;
  }

  Communicator comm_;
  Memory tally_;
  std::vector<cudaStream_t> streams_;
  std::vector<Memory> inputs_, outputs_;
};

}  // namespace jaxreduce::gpu
