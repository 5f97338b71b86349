// The staged kernels that run beside a GEMM. The usual ones have no registers to spare for that.
#include "gpu/collectives/kernels.h"
#include "gpu/collectives/two_shot.cuh"

namespace jaxreduce::gpu {

CollectiveKernel FindOverlappedKernel(const Collective& c, int ranks) {
  return WithPlainCall(
      c.operation, c, ranks,
      []<class Known, class Format, class Ranks>(Known, Format, Ranks) -> CollectiveKernel {
        if constexpr (Known::value == Operation::kAllGather || std::is_same_v<Format, Float16> ||
                      std::is_same_v<Format, BFloat16>) {
          return &kKernel<SimpleTwoShot<Known::value, Plain<Format>, Ranks::value>>;
        } else {
          throw Error("a matmul's product has 16-bit values");
        }
      });
}

}  // namespace jaxreduce::gpu
