// A kernel's one argument.
#pragma once

#include <cstdint>

#include "comm/workspace.h"
#include "core/collective.h"

namespace jaxreduce::gpu {

// Lengths and positions count units: what a codec has one thread handle at a time.
struct Call {
  const void* input;
  void* output;
  int64_t length;  // of a piece; one-shot's only piece is the whole input
  uint32_t tile;   // how much of each piece a team handles in a round
  Divisor divisor;
  Endpoint endpoint;
  int64_t starts[kMaxRanks];  // of the ranks' pieces
};

using Kernel = void (*)(Call);

}  // namespace jaxreduce::gpu
