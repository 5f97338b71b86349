// Validates the calls that pack arrays for XLA's collective between hosts, and that unpack them.
#pragma once

#include <algorithm>
#include <vector>

#include "core/repacking.h"
#include "ffi/common/decode.h"

namespace jaxreduce {

// The last operand is the order of the rows. The other operands are the arrays and the result is
// the wire, or the reverse.
inline std::vector<Repacking> DecodeRepacking(bool packs, const ffi::Dictionary& attributes,
                                              ffi::RemainingArgs inputs,
                                              ffi::RemainingRets outputs) {
  std::vector<Buffer> arrays, others;
  for (size_t i = 0; i + 1 < inputs.size(); ++i) arrays.push_back(*inputs.get<Buffer>(i));
  for (size_t i = 0; i < outputs.size(); ++i) others.push_back(**outputs.get<Buffer>(i));
  if (!packs) std::swap(arrays, others);
  if (arrays.empty() || others.size() != 1) throw Error("a native call repacks arrays and a wire");
  const Buffer wire = others[0], order = *inputs.get<Buffer>(inputs.size() - 1);
  const ffi::DataType type = arrays[0].element_type();
  const int64_t length = Attribute<int64_t>(attributes, "length");
  const int64_t alignment = Attribute<int32_t>(attributes, "alignment");
  const int divisor = Attribute<int32_t>(attributes, "divisor");

  Repacking r{.packs = packs,
              .compression = DecodeCompression(attributes),
              .dtype = Dtype::kByte,
              .wire_dtype = Dtype::kByte,
              .terms = Attribute<int32_t>(attributes, "terms"),
              .divisor = {ReduceOp::kMean, divisor},
              .float64 = {divisor},
              .wire = static_cast<std::byte*>(wire.untyped_data()),
              .order = static_cast<const int32_t*>(order.untyped_data()),
              .rows = static_cast<int64_t>(order.element_count())};
  int block = kPackAlignment;
  r.wire_bytes = length * ffi::ByteWidth(wire.element_type());
  if (r.compression != Compression::kNone) {
    const CodecTraits codec = TraitsOf(r.compression);
    r.dtype = DecodeDtype(type);
    r.wire_dtype = DecodeEnum<Dtype>(attributes, "range", {"float32", "float16", "bfloat16"});
    r.wire_bytes = RoundUp(length / codec.values * codec.wire_bytes, 16);
    block = std::max(codec.values, block);
  } else if (r.terms > 1 || divisor > 1 || type != wire.element_type()) {
    r.dtype = DecodeReducedDtype(type, ReduceOp::kSum);
    r.wire_dtype = DecodeReducedDtype(wire.element_type(), ReduceOp::kSum);
    const bool widens = type == ffi::F16 && wire.element_type() == ffi::F32;
    if (!TraitsOf(r.dtype).is_float() || (type != wire.element_type() && !widens)) {
      throw Error("a native call can't repack ", type, " as ", wire.element_type());
    }
  }
  r.value_bytes = SizeOf(r.dtype);
  const int64_t scale = ffi::ByteWidth(type) / r.value_bytes;  // values in one of XLA's
  r.wire_length = length * scale;

  auto require = [](bool holds) {
    if (!holds) throw Error("a native call's arrays do not fit its wire");
  };
  require(order.element_type() == ffi::S32 && r.rows > 0 && r.terms > 0 && divisor > 0);
  require(alignment > 0 && alignment % block == 0);
  require(length > 0 && length % alignment == 0 && r.wire_bytes > 0);
  const int64_t wire_rows = wire.size_bytes() / r.wire_bytes;
  require(wire_rows * r.wire_bytes == static_cast<int64_t>(wire.size_bytes()));
  require(r.terms > 1 ? r.terms == wire_rows && r.rows == 1 : wire_rows % r.rows == 0);
  r.joined_length = wire_rows / r.terms / r.rows * r.wire_length;

  std::vector<Repacking> parts;
  int64_t first = 0;
  for (const Buffer& array : arrays) {
    const int64_t count = array.element_count();
    require(array.element_type() == type && count > 0 && count % r.rows == 0);
    if (parts.empty() || parts.back().count == Repacking::kMostArrays) parts.push_back(r);
    Repacking& part = parts.back();
    part.arrays[part.count++] = {static_cast<std::byte*>(array.untyped_data()),
                                 count / r.rows * scale, first};
    first += RoundUp(count / r.rows, alignment) * scale;
    part.width = first - part.arrays[0].first;
  }
  require(first <= r.joined_length);
  parts.back().width += r.joined_length - first;
  return parts;
}

}  // namespace jaxreduce
