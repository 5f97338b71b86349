// A collective beside a GEMM spreads its traffic over the time that the GEMM takes. These functions
// estimate that time from the GEMM's peak rate. A real GEMM is slower, so the limit errs high.
#pragma once

#include <algorithm>
#include <cmath>

#include "gpu/collectives/plan.h"
#include "gpu/gemm/gemm.h"

namespace jaxreduce::gpu {

inline constexpr double kProductsPerCycle = 2048;  // of one SM

// Of a round's time, for each pass that sends and each that reads. The rest is for signals.
struct Shares {
  double sending, reading = 0.15;
};

inline RateLimit Spread(int64_t length, double round_cycles, Shares shares, const Plan& transfer) {
  const double cycles = round_cycles / transfer.tile;
  return {length, static_cast<float>(shares.sending * cycles),
          static_cast<float>(shares.reading * cycles), /*awaits_stores=*/false};
}

// The time in which every cluster finishes one item.
inline double WaveCycles(const sm90::Gemm& gemm) {
  return TileRows(gemm.shape) * TileColumns(gemm.shape) / kProductsPerCycle * gemm.args.k;
}

inline double GemmCycles(const sm90::Gemm& gemm) {
  return CeilDiv(gemm.scheduler.items(), gemm.clusters) * WaveCycles(gemm);
}

inline int64_t RoundUnits(const Plan& transfer) {
  return int64_t{transfer.blocks} * transfer.thread_groups * transfer.tile;
}

inline double RoundCycles(const Plan& transfer, const sm90::Gemm& gemm) {
  return GemmCycles(gemm) * RoundUnits(transfer) / transfer.chunks.length;
}

// No computation hides the first round of a gather or the last of a sum, so short rounds are
// better. But the link is idle during each round's signals, which have to stay a small part of it.
inline void ShortenRounds(Plan& transfer, const sm90::Gemm& gemm) {
  constexpr double kShortestRoundCycles = 100'000, kMostParts = 4;
  const int parts = std::clamp(RoundCycles(transfer, gemm) / kShortestRoundCycles, 1.0, kMostParts);
  transfer.tile = RoundUp(CeilDiv(transfer.tile, parts), kWarp);
}

// Every row must arrive before the wave that first reads it. The gather goes about twice as fast as
// that, because the GEMM gets its SMs when it ends. A GEMM without rows of its own begins a wave
// late.
inline RateLimit GatherRateLimit(const Plan& transfer, const sm90::Gemm& gemm) {
  const int rows = gemm.scheduler.chunk_rows();
  double round_cycles = INFINITY;
  for (int row = 0; row < rows; ++row) {
    const int waves = gemm.scheduler.FirstReader(row) / gemm.clusters + !gemm.gathering.own_chunk;
    const int64_t rounds = CeilDiv(transfer.chunks.length / rows * (row + 1), RoundUnits(transfer));
    round_cycles = std::min(round_cycles, waves * WaveCycles(gemm) / rounds);
  }
  return Spread(transfer.chunks.length, 0.45 * round_cycles, {.sending = 0.58}, transfer);
}

// Rows are sent as fast as they are computed. Rows that finish in the last wave have no limit.
inline RateLimit SumRateLimit(Operation operation, const Plan& transfer, const sm90::Gemm& gemm) {
  const TileScheduler& scheduler = gemm.scheduler;
  const int waves = CeilDiv(scheduler.items(), gemm.clusters);
  int early_rows = 0;
  while (scheduler.ItemsFor(early_rows + 1) <= (waves - 1) * gemm.clusters) ++early_rows;
  const int64_t length = transfer.chunks.length;
  const int64_t early = length / scheduler.chunk_rows() * early_rows - RoundUnits(transfer);
  const Shares shares = operation == Operation::kAllReduce ? Shares{0.3, 0.2} : Shares{0.67};
  return Spread(early, RoundCycles(transfer, gemm), shares, transfer);
}

}  // namespace jaxreduce::gpu
