#include "gpu/collectives/direct.cuh"
#include "gpu/collectives/direct_segments.cuh"
#include "gpu/collectives/kernels.h"

namespace jaxreduce::gpu {

CollectiveKernel FindDirectKernel(Operation operation, const KernelKey& key) {
  return WithPlainCall(
      operation, key.collective, key.ranks,
      []<class Known, class Format, class Ranks>(Known, Format, Ranks) -> CollectiveKernel {
        return &kKernel<Direct<Known::value, Format, Ranks::value>>;
      });
}

CollectiveKernel FindOverlappedDirectKernel(const Collective& c, int ranks) {
  return WithPlainCall(
      c.operation, c, ranks,
      []<class Known, class Format, class Ranks>(Known, Format, Ranks) -> CollectiveKernel {
        return &kKernel<OverlappedDirect<Known::value, Format, Ranks::value>>;
      });
}

CombinedKernel FindCombinedDirectKernel(const Collective& c, int ranks) {
  return WithPlainCall(
      c.operation, c, ranks,
      []<class Known, class Format, class Ranks>(Known, Format, Ranks) -> CombinedKernel {
        return &kKernel<CombinedDirect<Known::value, Format, Ranks::value>>;
      });
}

}  // namespace jaxreduce::gpu
