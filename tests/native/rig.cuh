// A group whose ranks are streams of one GPU, without JAX. For protocol tests and benchmarks.
#pragma once

#include <cuda_runtime.h>

#include <chrono>
#include <cstdlib>
#include <numeric>
#include <vector>

#include "gpu/collectives/launch.h"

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

// A rank's input is a function of a seed, so that any thread can work out the right sum.
struct Data {
  uint32_t seed;
  bool integers = false;  // whose sum is exact in any order

  JR_INLINE float At(int rank, int64_t i) const {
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

// The right values of the whole array from `first` on, before their rounding to the format.
template <class Format, int kBits>
__device__ void RightValues(const Collective& c, Data data, int ranks, int64_t first,
                            float (&values)[kBlockValues]) {
  auto input = [&](int rank, int64_t i) { return Format::Widen(Format::Round(data.At(rank, i))); };
  if constexpr (kBits != 0) {
    BlockSum<kBits> sum;
    for (int rank = 0; rank < ranks; ++rank) {
      for (int i = 0; i < kBlockValues; ++i) values[i] = input(rank, first + i);
      sum.Add(Block<kBits>::Encode(values));
    }
    sum.template Take<Format>({}, values);
    if (c.operation == Operation::kAllReduce) {
      Block<kBits>::Encode(values).template Decode<Format>(values);
    }
  } else {
    const int64_t chunk = c.count / ranks;
    for (int i = 0; i < kBlockValues; ++i) {
      values[i] = kEmptySum;
      for (int rank = 0; rank < ranks; ++rank) values[i] += input(rank, first + i);
      if (c.operation == Operation::kAllGather) {
        values[i] = input((first + i) / chunk, (first + i) % chunk);
      }
      if (c.mean) values[i] /= ranks;
    }
  }
}

// Also overwrites the output, so that the next call can't pass on this one's result.
template <class Format, int kBits>
__global__ void Compare(Collective c, Data data, int rank, int ranks, void* output, Tally* tally) {
  const bool scatters = c.operation == Operation::kReduceScatter;
  const int64_t count = scatters ? c.count / ranks : c.count;
  for (int64_t at = FirstIndex() * kBlockValues; at < count; at += IndexStride() * kBlockValues) {
    float values[kBlockValues];
    RightValues<Format, kBits>(c, data, ranks, (scatters ? rank * count : 0) + at, values);
    for (int i = 0; i < kBlockValues && at + i < count; ++i) {
      auto& bits = static_cast<typename Format::Bits*>(output)[at + i];
      if (bits != Format::Round(values[i])) {
        atomicAdd(isnan(Format::Widen(bits)) ? &tally->nans : &tally->wrong, 1);
      }
      bits = Format::Round(999);
    }
  }
}

class Rig {
 public:
  Rig(int ranks, int64_t max_bytes, const CommunicatorOptions& options = {})
      : comm_(Ordinals(ranks), std::vector(ranks, Member{0, ranks}), options),
        tally_(Allocate(sizeof(Tally), Placement::kDevice, "a tally")),
        streams_(ranks) {
    LoadKernels(comm_);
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
  int ranks() const { return comm_.ranks(); }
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
    Run(rank, c, input(rank), output(rank), tag);
  }

  void Run(int rank, const Collective& c, const void* from, void* to, uint32_t tag = 1) {
    Launch(c, MakePlan(c, comm_), comm_.DeviceCommOf(rank, tag, timeout), from, to, stream(rank));
  }

  void Verify(int rank, const Collective& c, Data data) {
    WithFormat(c.dtype, [&]<class Format>(Format) {
      auto kernel = Compare<Format, 0>;
      if (c.compression != Compression::kNone) {
        kernel = WithCodeBits(c.compression, [](auto bits) { return Compare<Format, bits()>; });
      }
      kernel<<<16, 256, 0, stream(rank)>>>(c, data, rank, ranks(), output(rank),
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

  std::chrono::nanoseconds timeout = std::chrono::seconds(kEmulated ? 60 : 5);

 private:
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
