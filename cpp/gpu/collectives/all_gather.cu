#include "gpu/collectives/kernels.h"
#include "gpu/collectives/two_shot.cuh"

namespace jaxreduce::gpu {

// A gather adds nothing, so the kernel of one format moves the bytes of any dtype.
template <>
CollectiveKernel FindKernel<Operation::kAllGather>(const KernelKey& key) {
  // The low-latency protocol reserves a bit pattern, which arbitrary bytes cannot spare.
  if (key.protocol != Protocol::kSimple || key.compression != Compression::kNone) return nullptr;
  return WithUnrolledRanks(key.ranks, []<class Ranks>(Ranks) -> CollectiveKernel {
    return &kKernel<SimpleTwoShot<Operation::kAllGather, Plain<Float32>, Ranks::value>>;
  });
}

}  // namespace jaxreduce::gpu
