// From XLA's buffers, attributes and errors to ours, and back.
#pragma once

#include <exception>
#include <memory>
#include <string_view>

#include "core/codec.h"
#include "core/collective.h"
#include "core/error.h"
#include "site.h"
#include "xla/ffi/api/ffi.h"

namespace jaxreduce {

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

// The instantiate stage of every target: it runs once, when a program is compiled or loaded.
template <class State>
ffi::ErrorOr<std::unique_ptr<State>> Instantiate(ffi::Dictionary attributes) {
  const auto devices = attributes.get<ffi::Span<const int32_t>>("devices");
  const auto group_sizes = attributes.get<ffi::Span<const int32_t>>("group_sizes");
  if (devices.has_error()) return ffi::Unexpected(devices.error());
  if (group_sizes.has_error()) return ffi::Unexpected(group_sizes.error());
  std::unique_ptr<State> state;
  ffi::Error error = Guard([&] { state = std::make_unique<State>(*devices, *group_sizes); });
  if (error.failure()) return ffi::Unexpected(std::move(error));
  return state;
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
                                   const ffi::Dictionary& attributes, const ffi::AnyBuffer& input,
                                   const ffi::AnyBuffer& output) {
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

}  // namespace jaxreduce
