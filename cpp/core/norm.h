// The epilogue of psum_rms_norm, for host and device: residual, RMSNorm and optional FP8.
//
// A row's squares are added in a binary tree, neighbours first, with zeros after its end. That
// order is the same however threads divide the row, so a token's bits never depend on its batch.
#pragma once

#include <cmath>
#include <cstdint>

#include "platform/portable.h"

namespace jaxreduce {

inline constexpr int kMaxNormRowBytes = 64 << 10;

struct Norm {
  int64_t rows;
  int stride;  // values in a row
  int width;   // the values that count; the rest of the row is zero padding
  double eps;
  bool float32_weight;  // or else of the input's type
  bool fp8;

  JR_INLINE float InverseRms(float squares) const {
    return static_cast<float>(1 / std::sqrt(static_cast<double>(squares) / width + eps));
  }
};

// The buffers of one rank. The total goes to the all-reduce's own output.
struct NormBuffers {
  const void* residual;
  const void* weight;
  void* normed;   // e4m3fn codes with `fp8`
  float* scales;  // one per row, with `fp8`
};

}  // namespace jaxreduce
