// A matmul of a few tokens on sm_90, whose time is the reading of its weights.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"
#include "platform/portable.h"
#include "platform/runtime.h"

namespace jaxreduce::gpu {

inline constexpr int kMaxSkinnyRows = 64;
inline constexpr int kMaxWeights = 4;
inline constexpr int kSkinnyColumns = 128, kSkinnyDepth = 128;  // of what a block loads at once

// A matrix that no kernel of the call writes. It may be one layer of a stack.
struct Weights {
  const std::byte* stack;
  int64_t bytes;  // of a layer
  int layers;
  const int32_t* layer;  // in device memory; not read if there is only one

  JR_INLINE int Layer() const {
    const int index = layers > 1 ? *layer : 0;
    return index < 0 ? 0 : index < layers ? index : layers - 1;  // as XLA clamps it
  }
};

// parts[split, m, n] holds float32 sums over parts of k. Their total is the terms' products
// x[m, k] weights[k, columns], side by side. All arrays are row-major, and their rows are
// whole vectors. Each split has kSkinnyDepth of k or more. The order of a sum depends only on k and
// on the number of splits.
struct SkinnyMatmul {
  struct Term {
    const void* x;
    Weights weights;
    int columns;
  };

  Dtype dtype;  // of x, and of the weights unless they are int8
  bool has_int8;
  int m, k, n, splits;
  Term terms[kMaxWeights];  // those that are not used have no columns
  float* parts;
};

// How many of the SMs it occupies.
int BlocksFor(const SkinnyMatmul& matmul, int sms);

// If it `starts_early`, it loads its first weights while the previous kernel still computes x.
void LaunchSkinnyMatmul(const SkinnyMatmul& matmul, int sms, bool starts_early, Stream stream);

}  // namespace jaxreduce::gpu
