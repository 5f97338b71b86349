// Chooses a GEMM's tile shape and the order of its tiles.
#pragma once

#include <cstdint>

#include "gpu/gemm/gemm.h"

namespace jaxreduce::gpu {

using sm90::GemmArgs;

inline constexpr int kWidestBand = 8;  // see TileScheduler::band

// For at most `sms` SMs. It takes the tile shape that wastes least of the last wave, among those
// with at most `most_rows` rows.
sm90::Gemm PlanMatmul(const GemmArgs& args, int sms, int most_rows = INT32_MAX);

// Reads chunk i of A's rows once signals[i] is not zero, starting with the chunk `pivot`.
sm90::Gemm PlanAsyncInputMatmul(const GemmArgs& args, const sm90::Signals& signals, int pivot,
                                int sms);

// If the GEMM is long, its `claims` are `scratch`, which the caller must then set to zero.
sm90::GroupedGemm PlanGroupedMatmul(const sm90::GroupedArgs& args, int sms, uint32_t* scratch);

}  // namespace jaxreduce::gpu
