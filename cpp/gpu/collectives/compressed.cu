// The compressed kernels of two-shot and of reduce-scatter.
#include "gpu/collectives/kernels.h"
#include "gpu/collectives/two_shot.cuh"

namespace jaxreduce::gpu {

Kernel CompressedKernel(Operation operation, Compression compression, Dtype dtype, int ranks) {
  return WithFormat(dtype, [&]<class Format>(Format) {
    return WithCodeBits(compression, [&]<class Bits>(Bits) -> Kernel {
      using Codec = Quantized<Format, Bits::value>;
      // These kernels are long, and go through the ranks a few at a time whatever their number.
      // Only a pair has too few ranks to fill a thread's loads that way.
      if (operation == Operation::kReduceScatter) {
        return SimpleTwoShot<Operation::kReduceScatter, Codec, kMaxRanks>;
      }
      return ranks == 2 ? SimpleTwoShot<Operation::kAllReduce, Codec, 2>
                        : SimpleTwoShot<Operation::kAllReduce, Codec, kMaxRanks>;
    });
  });
}

}  // namespace jaxreduce::gpu
