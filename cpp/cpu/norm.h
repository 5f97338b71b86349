#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "core/norm.h"

namespace jaxreduce::cpu {

// The epilogue of one row. `sums` and `totals` are whole arrays, and may be the same one.
void NormalizeRow(Dtype dtype, const Norm& norm, const NormBuffers& buffers, int64_t row,
                  const void* sums, void* totals);

}  // namespace jaxreduce::cpu
