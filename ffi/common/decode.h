// From XLA's buffers, attributes and errors to ours, and back.
#pragma once

#include <exception>
#include <memory>
#include <string_view>

#include "core/codecs/block_int.h"
#include "core/collective.h"
#include "core/fp8.h"
#include "core/norm.h"
#include "ffi/common/call_site.h"
#include "platform/error.h"
#include "xla/ffi/api/ffi.h"

namespace jaxreduce {

using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<Buffer>;

// Adds buffers to a binding. One can't be moved, so each step returns the next one's result.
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

// The instantiate stage of every target: it runs once, when a program is compiled or loaded.
template <class State>
ffi::ErrorOr<std::unique_ptr<State>> Instantiate(ffi::Dictionary attributes) {
  std::unique_ptr<State> state;
  ffi::Error error = Guard([&] {
    state = std::make_unique<State>(Attribute<ffi::Span<const int32_t>>(attributes, "devices"),
                                    Attribute<ffi::Span<const int32_t>>(attributes, "group_sizes"),
                                    Attribute<uint32_t>(attributes, "fingerprint"));
  });
  if (error.failure()) return ffi::Unexpected(std::move(error));
  return state;
}

inline Dtype DecodeDtype(ffi::DataType dtype) {
  if (dtype == ffi::F32) return Dtype::kFloat32;
  if (dtype == ffi::F16) return Dtype::kFloat16;
  if (dtype == ffi::BF16) return Dtype::kBFloat16;
  throw Error("a native call takes float32, float16 or bfloat16, not ", dtype);
}

inline Algorithm DecodeAlgorithm(std::string_view name) {
  if (name == "auto") return Algorithm::kAuto;
  if (name == "one_shot") return Algorithm::kOneShot;
  if (name == "two_shot") return Algorithm::kTwoShot;
  throw Error("a native call has the unknown algorithm '", name, "'");
}

inline Compression DecodeCompression(std::string_view name) {
  if (name == "none") return Compression::kNone;
  if (name == "q8") return Compression::kQ8;
  if (name == "q6") return Compression::kQ6;
  if (name == "q4") return Compression::kQ4;
  throw Error("a native call has the unknown compression '", name, "'");
}

inline Collective DecodeCollective(Operation operation, int ranks,
                                   const ffi::Dictionary& attributes, const Buffer& input,
                                   const Buffer& output) {
  const size_t in = input.size_bytes() * (operation == Operation::kAllGather ? ranks : 1);
  const size_t out = output.size_bytes() * (operation == Operation::kReduceScatter ? ranks : 1);
  if (in == 0 || in != out) {
    throw Error("a native call of ", ranks, " ranks has ", input.size_bytes(),
                " bytes of input and ", output.size_bytes(), " of output");
  }
  if (operation == Operation::kAllGather) {
    return {.dtype = Dtype::kByte,
            .count = static_cast<int64_t>(out),
            .operation = operation,
            .has_nan = Attribute<bool>(attributes, "has_nan")};
  }
  const Collective collective{
      .dtype = DecodeDtype(input.element_type()),
      .count = static_cast<int64_t>(input.element_count()),
      .algorithm = DecodeAlgorithm(Attribute<std::string_view>(attributes, "algorithm")),
      .compression = DecodeCompression(Attribute<std::string_view>(attributes, "compression")),
      .operation = operation,
      .mean = Attribute<bool>(attributes, "mean")};
  if (collective.compression != Compression::kNone && output.element_count() % kBlockValues != 0) {
    throw Error("a compressed native call has ", output.element_count(),
                " values, not whole blocks");
  }
  return collective;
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
