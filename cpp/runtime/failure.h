// Why a group stopped working. A failed group stays failed: its ranks are out of step.
#pragma once

#include <cstdint>

#include "platform/error.h"
#include "runtime/devices.h"

namespace jaxreduce {

enum class Cause : uint16_t { kNone, kTimeout, kDifferentCall, kOverlap, kNoLaunch };

// One word, so that a kernel can record it with one store.
struct alignas(4) Failure {
  Cause cause;
  uint16_t rank;  // the rank at fault
};

// `advice` is a back end's own sentence on the cause, with a space before it.
Error Describe(Failure failure, const Devices& devices, const char* advice = "");

// For async_input_matmul, which waits for a producer instead of a peer.
Error DescribeLateChunk(int chunk);

}  // namespace jaxreduce
