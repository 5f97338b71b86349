#include "ffi/gpu/ragged_dot.h"

#include "ffi/gpu/call_site.h"
#include "ffi/gpu/matmul.h"
#include "gpu/collectives/control.h"
#include "gpu/gemm/heuristics.h"
#include "gpu/quantize/quantize.h"
#include "platform/launch.h"

namespace jaxreduce::gpu {
namespace {

using Sizes = ffi::Buffer<ffi::S32>;

// If the operands are FP8, the scales of the rows and the columns follow the sizes.
sm90::GroupedArgs DecodeGrouped(const ffi::Dictionary& attributes, const Buffer& lhs,
                                const Buffer& rhs, const Sizes& sizes, ffi::RemainingArgs scales,
                                const Buffer& result) {
  using enum sm90::GroupedProduct;
  const auto name = Attribute<std::string_view>(attributes, "product");
  const auto product = name == "forward"      ? kForward
                       : name == "transposed" ? kTransposed
                                              : kWeightsGradient;
  const bool is_fp8 = lhs.element_type() == ffi::F8E4M3FN, is_int8 = rhs.element_type() == ffi::S8;
  const bool is_wide = result.element_type() == ffi::F32;
  if (lhs.dimensions().size() != 2 || result.dimensions().size() < 2 ||
      (is_fp8 && (product != kTransposed || scales.size() != 2)) ||
      (is_int8 && product != kForward)) {
    throw Error("the grouped matmul '", name, "' can't take these operands");
  }
  const int64_t m = lhs.dimensions()[0], k = lhs.dimensions()[1], n = result.dimensions().back();
  const int64_t groups = sizes.element_count(), rows = m * n, weights = groups * k * n;
  if (std::min({m, n, k, groups}) == 0 || std::max({m, n, k, groups}) > sm90::kMostGroupedLength ||
      k % (is_fp8 ? 16 : 8) || n % (is_int8 ? 16 : 8)) {
    throw Error("the grouped matmul can't tile m = ", m, ", k = ", k, ", n = ", n);
  }
  const ffi::DataType narrow = !is_fp8   ? lhs.element_type()
                               : is_wide ? ffi::BF16
                                         : result.element_type();
  Require(rhs, is_int8 ? ffi::S8 : lhs.element_type(),
          product == kWeightsGradient ? rows : weights);
  Require(result, is_wide ? ffi::F32 : narrow, product == kWeightsGradient ? weights : rows);
  RequireAligned(lhs.untyped_data(), rhs.untyped_data(), result.untyped_data());
  auto floats = [&](int position, int64_t count) {
    const Buffer buffer = scales.get<Buffer>(position).value();
    Require(buffer, ffi::F32, count);
    return static_cast<const float*>(buffer.untyped_data());
  };
  return {product,
          DecodeDtype(narrow),
          static_cast<int>(m),
          static_cast<int>(n),
          static_cast<int>(is_fp8 ? k / 2 : k),
          static_cast<int>(groups),
          sizes.typed_data(),
          lhs.untyped_data(),
          rhs.untyped_data(),
          result.untyped_data(),
          is_wide,
          is_int8,
          is_fp8 ? floats(0, m) : nullptr,
          is_fp8 ? floats(1, groups * n) : nullptr};
}

ffi::Error RaggedDot(GpuCallSite* site, ffi::RunId, int32_t device, ffi::Dictionary attributes,
                     Stream stream, Buffer lhs, Buffer rhs, Sizes sizes, ffi::RemainingArgs scales,
                     Result result, ffi::Result<ffi::BufferR0<ffi::U32>> scratch) {
  const TraceRange range("jaxreduce_ragged_dot");
  return Guard([&] {
    const int sms = site->matmul_sms.LeftForGemm(SmCount(RequireSm90(device)));
    const sm90::GroupedGemm gemm = PlanGroupedMatmul(
        DecodeGrouped(attributes, lhs, rhs, sizes, scales, *result), sms, scratch->typed_data());
    if (gemm.claims) LaunchSetWord(gemm.claims, 0, stream);
    sm90::LaunchGemm(gemm, stream);
  });
}

ffi::Error QuantizeWeights(GpuCallSite*, ffi::RunId, int32_t, ffi::Dictionary, Stream stream,
                           Buffer weights, Sizes sizes, Result codes, Result scales) {
  const TraceRange range("jaxreduce_quantize_weights");
  return Guard([&] {
    const auto shape = weights.dimensions();
    if (shape.size() != 3 || shape[0] != static_cast<int64_t>(sizes.element_count())) {
      throw Error("the weights are not one matrix for each group");
    }
    Require(*codes, ffi::F8E4M3FN, weights.element_count());
    Require(*scales, ffi::F32, shape[0] * shape[2]);
    LaunchQuantize(
        {DecodeDtype(weights.element_type()), shape[0], shape[1], shape[2], sizes.typed_data(),
         weights.untyped_data(), static_cast<uint8_t*>(codes->untyped_data()),
         static_cast<float*>(scales->untyped_data())},
        stream);
  });
}

XLA_FFI_DEFINE_HANDLER(kRaggedDot, RaggedDot,
                       BindStream()
                           .Arg<Buffer>()
                           .Arg<Buffer>()
                           .Arg<Sizes>()
                           .RemainingArgs()
                           .Ret<Buffer>()
                           .Ret<ffi::BufferR0<ffi::U32>>(),
                       {kInGraphs});
XLA_FFI_DEFINE_HANDLER(kQuantizeWeights, QuantizeWeights,
                       BindStream().Arg<Buffer>().Arg<Sizes>().Ret<Buffer>().Ret<Buffer>(),
                       {kInGraphs});

}  // namespace

void AddRaggedDot(std::vector<Target>& targets) {
  targets.insert(targets.end(), {{"jaxreduce_ragged_dot", kRaggedDot},
                                 {"jaxreduce_quantize_weights", kQuantizeWeights}});
}

}  // namespace jaxreduce::gpu
