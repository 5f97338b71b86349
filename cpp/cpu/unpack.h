#pragma once

#include <cstring>

#include "core/unpacking.h"

namespace jaxreduce::cpu {

inline void Unpack(const Unpacking& unpacking) {
  for (const auto& [source, target, bytes] : unpacking.pieces) {
    for (int row = 0; row < unpacking.rows; ++row) {
      std::memcpy(target + row * bytes, source + row * unpacking.stride, bytes);
    }
  }
}

}  // namespace jaxreduce::cpu
