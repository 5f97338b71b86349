// Turns int8 weights into what the tensor cores multiply.
#pragma once

#include <type_traits>

#include "core/dtype.h"
#include "platform/intrinsics.cuh"

namespace jaxreduce::gpu {

// Bytes 0 and 2 of the word are int8. Their low 7 bits and their sign bits each become the end of a
// power of two whose last bit is worth 1, and the difference of those is exact.
template <class Format>
__device__ uint32_t WidenInt8Pair(uint32_t word) {
  constexpr bool kIsHalf = std::is_same_v<Format, Float16>;
  constexpr uint32_t kPower = kIsHalf ? 0x6400'6400 : 0x4300'4300;
  using Pair = std::conditional_t<kIsHalf, Float16Pair, BFloat16Pair>;
  return BitCast<uint32_t>(__hsub2(BitCast<Pair>(AndOr(word, 0x007f'007f, kPower)),
                                   BitCast<Pair>(AndOr(word, 0x0080'0080, kPower))));
}

}  // namespace jaxreduce::gpu
