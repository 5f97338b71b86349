#include "gpu/gemm/gemm.h"
#include "gpu/gemm/sm90/dense.cuh"
#include "gpu/gemm/sm90/grouped.cuh"
#include "gpu/gemm/sm90/kernel.cuh"

namespace jaxreduce::gpu::sm90 {
namespace {

template <class Format, TileShape kShape, class Value, Major kA, Major kB>
void LaunchDense(const Gemm& gemm, Stream stream) {
  using S = Dense<kShape>;
  Launch<S, Mainloop<Value, S::kM, S::kN, S::kN, kA, kB>, Format>(
      gemm, stream, /*beside_previous=*/gemm.gathering.progress.counts != nullptr);
}

template <class Format, TileShape kShape, Major kA = Major::K>
void LaunchDense(const Gemm& gemm, Stream stream) {
  if (gemm.args.row_scales)
    return LaunchDense<Format, kShape, E4M3, Major::K, Major::K>(gemm, stream);
  gemm.args.column_major_b ? LaunchDense<Format, kShape, Format, kA, Major::K>(gemm, stream)
                           : LaunchDense<Format, kShape, Format, kA, Major::MN>(gemm, stream);
}

template <class Format>
void LaunchIn(const Gemm& gemm, Stream stream) {
  switch (gemm.shape) {
    case TileShape::k128x256:
      return gemm.args.column_major_a
                 ? LaunchDense<Format, TileShape::k128x256, Major::MN>(gemm, stream)
                 : LaunchDense<Format, TileShape::k128x256>(gemm, stream);
    case TileShape::k256x160:
      return LaunchDense<Format, TileShape::k256x160>(gemm, stream);
    case TileShape::k128x128:
      return LaunchDense<Format, TileShape::k128x128>(gemm, stream);
  }
  ThrowUnsupported("tile shape", gemm.shape);
}

template <class Format, GroupedProduct kProduct, class Value = Format, bool kInt8 = false>
void LaunchGrouped(const GroupedGemm& gemm, Stream stream) {
  using S = Grouped<kProduct>;
  constexpr Major kA = kProduct == GroupedProduct::kTransposed ? Major::K : Major::MN;
  constexpr Major kB = S::kIsGradient ? Major::MN : Major::K;
  Launch<S, Mainloop<Value, S::kM, S::kN, S::kLeastN, kA, kB, kInt8>, Format>(gemm, stream);
}

template <class Format>
void LaunchIn(const GroupedGemm& gemm, Stream stream) {
  using enum GroupedProduct;
  switch (gemm.args.product) {
    case kForward:
      return gemm.args.int8_weights ? LaunchGrouped<Format, kForward, Format, true>(gemm, stream)
                                    : LaunchGrouped<Format, kForward>(gemm, stream);
    case kTransposed:
      return gemm.args.row_scales ? LaunchGrouped<Format, kTransposed, E4M3>(gemm, stream)
                                  : LaunchGrouped<Format, kTransposed>(gemm, stream);
    case kWeightsGradient:
      return LaunchGrouped<Format, kWeightsGradient>(gemm, stream);
  }
  ThrowUnsupported("product", gemm.args.product);
}

template <class Problem>
void LaunchForDtype(const Problem& gemm, Stream stream) {
  if (gemm.args.dtype == Dtype::kFloat16) return LaunchIn<Float16>(gemm, stream);
  if (gemm.args.dtype == Dtype::kBFloat16) return LaunchIn<BFloat16>(gemm, stream);
  ThrowUnsupported("dtype", gemm.args.dtype);
}

}  // namespace

const bool kHasGemm = true;

void LaunchGemm(const Gemm& gemm, Stream stream) { LaunchForDtype(gemm, stream); }
void LaunchGemm(const GroupedGemm& gemm, Stream stream) { LaunchForDtype(gemm, stream); }

}  // namespace jaxreduce::gpu::sm90
