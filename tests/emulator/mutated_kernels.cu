// A mutant compiles these kernels with an edited protocol. The linker prefers them to the
// product's.
#include "gpu/collectives/direct.cuh"
#include "gpu/collectives/low_latency.cuh"
#include "gpu/collectives/pairwise.cuh"

namespace jaxreduce::gpu {

template <int... kRanks>
void (*kernels[])(KernelParams) = {
    LowLatency<Operation::kAllGather, Float32, kRanks>...,
    LowLatency<Operation::kAllReduce, Words, kRanks, Algorithm::kOneShot>...,
    LeanTwoShot<Operation::kAllGather, Float32, kRanks>...,
    Direct<Operation::kAllGather, Float32, kRanks>...,
    SimpleTwoShot<Operation::kAllGather, Pairwise<Float32>, kMaxRanks>};

auto* all_kernels = kernels<2, 4, kMaxRanks>;

}  // namespace jaxreduce::gpu
