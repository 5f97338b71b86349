#pragma once

#include <nvtx3/nvToolsExt.h>

namespace jaxreduce::gpu {

// An NVTX range that lasts as long as this object. Without a profiler it costs a few instructions.
class TraceRange {
 public:
  explicit TraceRange(const char* name) { nvtxRangePushA(name); }
  TraceRange(const TraceRange&) = delete;
  ~TraceRange() { nvtxRangePop(); }
};

}  // namespace jaxreduce::gpu
