// From XLA's buffers, attributes and errors to ours, and back.
#pragma once

#include <exception>
#include <memory>
#include <string_view>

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

inline Collective DecodeCollective(const ffi::Dictionary& attributes, const ffi::AnyBuffer& input,
                                   const ffi::AnyBuffer& output) {
  if (input.size_bytes() == 0 || output.size_bytes() != input.size_bytes()) {
    throw Error("a native call has ", input.size_bytes(), " bytes of input and ",
                output.size_bytes(), " of output");
  }
  return {.dtype = DecodeDtype(input.element_type()),
          .count = static_cast<int64_t>(input.element_count()),
          .algorithm = DecodeAlgorithm(Attribute<std::string_view>(attributes, "algorithm")),
          .mean = Attribute<bool>(attributes, "mean")};
}

}  // namespace jaxreduce
