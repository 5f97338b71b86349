// A gather that reads a slice of a larger array, and a scatter that writes one. The array may be
// float32 while 16-bit values travel.
#pragma once

#include "core/collective.h"
#include "gpu/comm/shape.h"
#include "platform/runtime.h"

namespace jaxreduce::gpu {

// The array is [any, count, run], and the slice is [:, first + step * *index, :].
struct Slice {
  int64_t run;  // in values
  int count;
  const int32_t* index;  // in device memory; not read if `count` is 1
  uint32_t first, step;  // as in XLA, the arithmetic wraps around and its result is clamped
  bool is_wide;          // whether the array is float32, and the collective's dtype is not
};

// The array is a gather's input, or a scatter's output.
void LaunchSliced(const Array& array, const Slice& slice, const CommShape& shape,
                  const DeviceComm& comm, Stream stream);

}  // namespace jaxreduce::gpu
