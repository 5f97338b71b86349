// A thread packs or unpacks one unit. No kernel here waits for another rank.
#include "core/partition.h"
#include "gpu/collectives/coded_wire.cuh"
#include "gpu/collectives/repack.h"
#include "platform/launch.h"

namespace jaxreduce::gpu {
namespace {

constexpr int kRepackThreads = 128;

template <class Codec>
using ThreadsParts = repacking::CodedWire<Codec, typename Codec::Part, PartEncoder<Codec>>;

template <class Wire>
__global__ void __launch_bounds__(kRepackThreads) Repack(const __grid_constant__ Repacking r) {
  const int64_t unit = int64_t{blockIdx.x} * kRepackThreads + threadIdx.x;
  if (unit < repacking::UnitsOf<Wire>(r)) repacking::RepackUnit<Wire>(r, unit);
}

}  // namespace

void LaunchRepack(const Repacking& r, Stream stream) {
  RequireAligned(r.wire);
  repacking::WithWire<ThreadsParts>(r, [&]<class Wire>(Wire) {
    const int blocks = CeilDiv(repacking::UnitsOf<Wire>(r), kRepackThreads);
    kKernel<Repack<Wire>>.Enqueue(r, stream, {blocks, dim3(kRepackThreads)});
  });
}

}  // namespace jaxreduce::gpu
