// A mover spreads its traffic over the time that the matmul leaves it. These work that time out for
// a matmul at its peak rate, which a real one never beats, so the pace errs on the fast side.
#pragma once

#include <algorithm>
#include <cmath>

#include "gpu/collectives/plan.h"
#include "gpu/gemm/gemm.h"

namespace jaxreduce::gpu {

// `sending` is a share of the round. What it and the reading leave is for signals, and to catch up.
inline Pace Spread(int64_t length, double round_cycles, double sending, const Plan& mover) {
  constexpr double kReading = 0.15;
  const double cycles = round_cycles / mover.tile;
  return {length, static_cast<float>(sending * cycles), static_cast<float>(kReading * cycles)};
}

// For all clusters to finish an item each.
inline double WaveCycles(const sm90::Gemm& gemm) {
  constexpr double kProductsPerCycle = 2048;  // of one SM
  return TileRows(gemm.shape) * TileColumns(gemm.shape) / kProductsPerCycle * gemm.product.k;
}

inline int64_t RoundUnits(const Plan& mover) {
  return int64_t{mover.blocks} * mover.teams * mover.tile;
}

// Every row is there before the wave that first reads it.
inline Pace PaceOfGather(const Plan& mover, const sm90::Gemm& gemm) {
  const int rows = gemm.schedule.piece_rows();
  double round_cycles = INFINITY;
  for (int row = 0; row < rows; ++row) {
    const int waves = gemm.schedule.FirstReader(row) / gemm.clusters;
    const int64_t rounds = CeilDiv(mover.pieces.length / rows * (row + 1), RoundUnits(mover));
    round_cycles = std::min(round_cycles, waves * WaveCycles(gemm) / rounds);
  }
  return Spread(mover.pieces.length, round_cycles, /*sending=*/0.5, mover);
}

// Rows leave as fast as they are made. What can't be gone before the last wave ends is not paced.
inline Pace PaceOfScatter(const Plan& mover, const sm90::Gemm& gemm) {
  const Schedule& schedule = gemm.schedule;
  const int waves = CeilDiv(schedule.items(), gemm.clusters);
  int early_rows = 0;
  while (schedule.ItemsFor(early_rows + 1) <= (waves - 1) * gemm.clusters) ++early_rows;
  const int64_t length = mover.pieces.length;
  const double round_cycles = waves * WaveCycles(gemm) * RoundUnits(mover) / length;
  const int64_t early = length / schedule.piece_rows() * early_rows - RoundUnits(mover);
  return Spread(early, round_cycles, /*sending=*/0.58, mover);
}

}  // namespace jaxreduce::gpu
