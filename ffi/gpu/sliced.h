// Decodes a gather or a scatter that has the attribute `slices`.
#pragma once

#include <utility>

#include "ffi/common/decode.h"
#include "gpu/fused/sliced.h"

namespace jaxreduce::gpu {

// If there are several slices, the index is the second operand. A scatter's third is then the array
// that it updates in place.
inline std::pair<Array, Slice> DecodeSliced(Operation operation, int ranks,
                                            const ffi::Dictionary& attributes,
                                            ffi::RemainingArgs inputs, ffi::RemainingRets outputs) {
  const Buffer input = inputs.get<Buffer>(0).value(), output = *outputs.get<Buffer>(0).value();
  const bool gathers = operation == Operation::kAllGather;
  const Buffer &array = gathers ? input : output, &whole = gathers ? output : input;
  Collective c = DecodeOptions(operation, attributes, whole.element_type());
  c.dtype = DecodeDtype(whole.element_type());
  c.count = whole.element_count();
  Slice slice{.run = Attribute<int64_t>(attributes, "run"),
              .count = Attribute<int32_t>(attributes, "slices"),
              .index = nullptr,
              .first = static_cast<uint32_t>(Attribute<int64_t>(attributes, "first")),
              .step = static_cast<uint32_t>(Attribute<int64_t>(attributes, "step")),
              .is_wide = array.element_type() != whole.element_type()};
  Require(array, slice.is_wide ? ffi::F32 : whole.element_type(), c.count / ranks * slice.count);
  if (slice.count > 1) {
    slice.index = inputs.get<ffi::BufferR0<ffi::S32>>(1).value().typed_data();
    if (!gathers && inputs.get<Buffer>(2).value().untyped_data() != output.untyped_data()) {
      throw Error("XLA has not let a scatter update its array in place");
    }
  }
  return {{c, input.untyped_data(), output.untyped_data()}, slice};
}

}  // namespace jaxreduce::gpu
