// Validates XLA's buffers and attributes, and converts them to the descriptions in cpp/core.
#pragma once

#include <algorithm>
#include <exception>
#include <string_view>
#include <utility>
#include <vector>

#include "core/collective.h"
#include "core/fp8.h"
#include "core/norm.h"
#include "core/partition.h"
#include "platform/error.h"
#include "xla/ffi/api/ffi.h"

namespace jaxreduce {

namespace ffi = xla::ffi;

using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<Buffer>;

// Adds buffers to a binding. A binding cannot be moved, so each step returns the next step's
// result.
template <int kOperands, int kResults, class Binding>
auto WithBuffers(Binding&& binding) {
  if constexpr (kOperands > 0) {
    return WithBuffers<kOperands - 1, kResults>(std::move(binding).template Arg<Buffer>());
  } else if constexpr (kResults > 1) {
    return WithBuffers<0, kResults - 1>(std::move(binding).template Ret<Buffer>());
  } else {
    return std::move(binding).template Ret<Buffer>();
  }
}

inline ffi::Error ToXla(const std::exception& error) {
  return {ffi::ErrorCode::kFailedPrecondition, error.what()};
}

// No exception may cross into XLA.
template <class Body>
ffi::Error Guard(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ToXla(error);
  }
}

template <class T>
T Attribute(const ffi::Dictionary& attributes, std::string_view name) {
  const auto value = attributes.get<T>(name);
  if (value.has_error()) throw Error("a native call lacks the attribute '", name, "'");
  return *value;
}

inline Dtype DecodeDtype(ffi::DataType dtype) {
  if (dtype == ffi::F32) return Dtype::kFloat32;
  if (dtype == ffi::F16) return Dtype::kFloat16;
  if (dtype == ffi::BF16) return Dtype::kBFloat16;
  throw Error("a native call takes float32, float16 or bfloat16, not ", dtype);
}

// A sum of complex values is that of their parts. The extrema of booleans are `any` and `all`.
inline Dtype DecodeReducedDtype(ffi::DataType dtype, ReduceOp op) {
  using enum Dtype;
  static constexpr std::pair<ffi::DataType, Dtype> kOthers[] = {
      {ffi::F64, kFloat64}, {ffi::C64, kFloat32}, {ffi::C128, kFloat64}, {ffi::PRED, kUInt8},
      {ffi::S8, kInt8},     {ffi::S16, kInt16},   {ffi::S32, kInt32},    {ffi::S64, kInt64},
      {ffi::U8, kUInt8},    {ffi::U16, kUInt16},  {ffi::U32, kUInt32},   {ffi::U64, kUInt64}};
  if (IsExtremum(op) ? dtype == ffi::C64 || dtype == ffi::C128 : dtype == ffi::PRED) {
    throw Error("a native call has no such reduction of ", dtype);
  }
  for (const auto& [theirs, ours] : kOthers) {
    if (dtype == theirs) return ours;
  }
  return DecodeDtype(dtype);
}

inline ReduceOp DecodeReduceOp(const ffi::Dictionary& attributes) {
  if (!attributes.contains("extremum")) {
    return Attribute<bool>(attributes, "mean") ? ReduceOp::kMean : ReduceOp::kSum;
  }
  const auto name = Attribute<std::string_view>(attributes, "extremum");
  if (name == "max") return ReduceOp::kMax;
  if (name == "min") return ReduceOp::kMin;
  throw Error("a native call has the unknown extremum '", name, "'");
}

// The attribute's value has to be one of `names`, which are in the order of the enumerators.
template <class Enum>
Enum DecodeEnum(const ffi::Dictionary& attributes, std::string_view attribute,
                std::initializer_list<std::string_view> names) {
  const auto name = Attribute<std::string_view>(attributes, attribute);
  const auto found = std::ranges::find(names, name);
  if (found == names.end())
    throw Error("a native call has the unknown ", attribute, " '", name, "'");
  return static_cast<Enum>(found - names.begin());
}

inline Method DecodeMethod(const ffi::Dictionary& attributes) {
  return {DecodeEnum<Algorithm>(attributes, "algorithm", {"one_shot", "two_shot", "pairwise"}),
          DecodeEnum<Protocol>(attributes, "protocol", {"low_latency", "simple", "direct"}),
          Attribute<bool>(attributes, "over_pcie")};
}

inline Compression DecodeCompression(const ffi::Dictionary& attributes) {
  const auto name = Attribute<std::string_view>(attributes, "compression");
  if (name == "none") return Compression::kNone;
  if (name == "lossless") return Compression::kLossless;
  for (Compression codec : kCodecs) {
    if (name == TraitsOf(codec).name) return codec;
  }
  throw Error("a native call has the unknown compression '", name, "'");
}

// All of a collective but its count.
inline Collective DecodeOptions(Operation operation, const ffi::Dictionary& attributes,
                                ffi::DataType dtype) {
  Collective c{.dtype = Dtype::kByte,
               .count = 0,
               .method = DecodeMethod(attributes),
               .compression = DecodeCompression(attributes),
               .operation = operation};
  if (c.traits().is_reduction) {
    c.reduce_op = DecodeReduceOp(attributes);
    c.dtype = DecodeReducedDtype(dtype, c.reduce_op);
    c.has_nan = TraitsOf(c.dtype).is_float();
    if (c.reduce_op == ReduceOp::kMean && !c.has_nan) {
      throw Error("a native call averages only floats");
    }
  } else {
    c.has_nan = Attribute<bool>(attributes, "has_nan");
  }
  if (c.compression != Compression::kNone) {
    if (IsExtremum(c.reduce_op)) throw Error("a native call compresses no extremum");
    c.dtype = DecodeDtype(dtype);
  }
  return c;
}

inline Collective WithCount(Collective c, int ranks, const Buffer& input, const Buffer& output) {
  const int64_t in = input.size_bytes() / SizeOf(c.dtype),
                out = output.size_bytes() / SizeOf(c.dtype);
  c.count = std::max(in, out);
  const bool divides = !c.traits().is_chunked() || c.count % ranks == 0;
  if (in == 0 || !divides || in != c.operand_count(ranks) || out != c.result_count(ranks)) {
    throw Error("a native call of ", ranks, " ranks has ", input.size_bytes(),
                " bytes of input and ", output.size_bytes(), " of output");
  }
  return c;
}

inline Collective DecodeCollective(Operation operation, int ranks,
                                   const ffi::Dictionary& attributes, const Buffer& input,
                                   const Buffer& output) {
  return WithCount(DecodeOptions(operation, attributes, input.element_type()), ranks, input,
                   output);
}

// Each array has a result. The prologue's result may follow the operands.
inline std::vector<Array> DecodeArrays(Operation operation, int ranks,
                                       const ffi::Dictionary& attributes, ffi::RemainingArgs inputs,
                                       ffi::RemainingRets outputs) {
  if (outputs.empty() || inputs.size() < outputs.size()) {
    throw Error("a native call has ", inputs.size(), " operands and ", outputs.size(), " results");
  }
  const ffi::DataType dtype = inputs.get<Buffer>(0).value().element_type();
  const Collective options = DecodeOptions(operation, attributes, dtype);
  std::vector<Array> arrays;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Buffer input = inputs.get<Buffer>(i).value(), output = *outputs.get<Buffer>(i).value();
    if (options.dtype != Dtype::kByte && input.element_type() != dtype) {
      throw Error("a native call computes with both ", dtype, " and ", input.element_type());
    }
    Collective collective = WithCount(options, ranks, input, output);
    collective.in_place = input.untyped_data() == output.untyped_data();
    arrays.push_back({collective, input.untyped_data(), output.untyped_data()});
  }
  return arrays;
}

inline void Require(const Buffer& buffer, ffi::DataType dtype, int64_t count) {
  if (buffer.element_type() != dtype || static_cast<int64_t>(buffer.element_count()) != count) {
    throw Error("a native call has a buffer of ", buffer.element_count(), " x ",
                buffer.element_type(), " in the place of ", count, " x ", dtype);
  }
}

// The input is a matrix, with a row for each scale.
inline std::pair<int64_t, int64_t> DecodeRows(const Buffer& input) {
  if (input.dimensions().size() != 2 || input.element_count() == 0 ||
      input.dimensions()[0] > INT32_MAX) {
    throw Error("a native call takes a matrix with 1 to 2^31 - 1 rows that are not empty");
  }
  return {input.dimensions()[0], input.dimensions()[1]};
}

inline Scaling DecodeScaling(std::string_view name) {
  if (name == "static") return Scaling::kStatic;
  if (name == "per_tensor") return Scaling::kPerTensor;
  if (name == "per_token") return Scaling::kPerToken;
  throw Error("a native call has the unknown scaling '", name, "'");
}

inline Quantization DecodeQuantization(const ffi::Dictionary& attributes, const Buffer& input,
                                       const Buffer& parameter, const Buffer& codes,
                                       const Buffer& scales) {
  const Scaling scaling = DecodeScaling(Attribute<std::string_view>(attributes, "scaling"));
  const auto [rows, width] = DecodeRows(input);
  if (scaling != Scaling::kPerToken && rows != 1) throw Error("a tensor's scale is for one row");
  const bool fnuz = codes.element_type() == ffi::F8E4M3FNUZ;
  Require(parameter, ffi::F32, 1);
  Require(codes, fnuz ? ffi::F8E4M3FNUZ : ffi::F8E4M3FN, rows * width);
  Require(scales, ffi::F32, rows);
  return {DecodeDtype(input.element_type()),
          fnuz ? Fp8::kE4M3Fnuz : Fp8::kE4M3Fn,
          scaling,
          rows,
          width,
          input.untyped_data(),
          static_cast<const float*>(parameter.untyped_data()),
          static_cast<uint8_t*>(codes.untyped_data()),
          static_cast<float*>(scales.untyped_data())};
}

inline Norm DecodeNorm(const ffi::Dictionary& attributes, const Buffer& input,
                       const Buffer& residual, const Buffer& weight, const Buffer& normed,
                       const Buffer& scales) {
  const auto [rows, stride] = DecodeRows(input);
  const ffi::DataType dtype = input.element_type();
  if (stride * SizeOf(DecodeDtype(dtype)) > kMaxNormRowBytes) {
    throw Error("a native norm takes rows of up to ", kMaxNormRowBytes, " bytes");
  }
  const Norm norm{rows,
                  static_cast<int>(stride),
                  Attribute<int32_t>(attributes, "width"),
                  Attribute<double>(attributes, "eps"),
                  weight.element_type() == ffi::F32,
                  normed.element_type() == ffi::F8E4M3FN};
  Require(residual, dtype, rows * stride);
  Require(weight, norm.float32_weight ? ffi::F32 : dtype, stride);
  Require(normed, norm.fp8 ? ffi::F8E4M3FN : dtype, rows * stride);
  Require(scales, ffi::F32, rows);
  return norm;
}

inline NormBuffers DecodeNormBuffers(const Buffer& residual, const Buffer& weight,
                                     const Buffer& normed, const Buffer& scales) {
  return {residual.untyped_data(), weight.untyped_data(), normed.untyped_data(),
          static_cast<float*>(scales.untyped_data())};
}

}  // namespace jaxreduce
