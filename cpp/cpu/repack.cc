#include "cpu/repack.h"

namespace jaxreduce::cpu {
namespace {

constexpr int64_t kRepackedInASlice = 1 << 16;

template <class Codec>
using WholeBlocks = repacking::CodedWire<Codec, typename Codec::Block>;

}  // namespace

std::shared_ptr<Job> MakeRepackingJob(const Repacking& r) {
  return repacking::WithWire<WholeBlocks>(r, [&]<class Wire>(Wire) {
    auto run = [r](int64_t first, int64_t count) {
      for (int64_t unit = first; unit < first + count; ++unit) repacking::RepackUnit<Wire>(r, unit);
    };
    return InSlices(repacking::UnitsOf<Wire>(r), kRepackedInASlice / Wire::kValues, run);
  });
}

}  // namespace jaxreduce::cpu
