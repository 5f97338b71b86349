// Stands in for sm90/gemm.cu. It takes the tiles that the schedule names, from where the real one
// would read them, and multiplies them with plain loops.
#include "gpu/gemm/gemm.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <thread>
#include <utility>
#include <vector>

#include "emulator/driver.h"

namespace jaxreduce::gpu::sm90 {
namespace {

template <class Format>
void MultiplyTile(const Gemm& gemm, TileScheduler::Tile tile) {
  using Bits = Format::Bits;
  const GemmArgs& p = gemm.args;
  const TileScheduler& scheduler = gemm.scheduler;
  const int64_t height = TileRows(gemm.shape), top = tile.row * height;
  const int64_t left = tile.column * TileColumns(gemm.shape);
  const int64_t width = std::min<int64_t>(TileColumns(gemm.shape), p.n - left);
  const bool is_own = gemm.gathering.own_chunk && scheduler.ChunkOf(tile.row) == scheduler.first;
  const auto* a = static_cast<const Bits*>(is_own ? gemm.gathering.own_chunk : p.a);
  const auto* b = static_cast<const Bits*>(p.b);

  std::vector<float> weights(p.k * width), sums(width);
  for (int64_t l = 0; l < p.k; ++l) {
    for (int64_t j = 0; j < width; ++j) {
      const int64_t at = p.column_major_b ? (left + j) * p.k + l : l * p.n + left + j;
      weights[l * width + j] = Format::Widen(b[at]);
    }
  }
  for (int64_t i = 0; i < std::min(height, p.m - top); ++i) {
    const int64_t row = (is_own ? scheduler.PlaceOf(tile.row) * height : top) + i;
    std::ranges::fill(sums, 0);
    for (int64_t l = 0; l < p.k; ++l) {
      const float x = Format::Widen(a[p.column_major_a ? l * p.m + row : row * p.k + l]);
      for (int64_t j = 0; j < width; ++j) sums[j] += x * weights[l * width + j];
    }
    Bits* d = static_cast<Bits*>(p.d) + (top + i) * p.n + left;
    for (int64_t j = 0; j < width; ++j) d[j] = Format::Round(sums[j]);
  }
}

void Announce(const Progress& progress, uint32_t items) {
  for (int i = 0; progress.counts && i < progress.workers; ++i) {
    std::atomic_ref(progress.counts[i]).store(items, std::memory_order_release);
  }
}

void MultiplyItems(const Gemm& gemm, int first) {
  for (int item = first; item < gemm.scheduler.items(); ++item) {
    if (gemm.departure.counts) std::this_thread::sleep_for(std::chrono::milliseconds(2));
    for (int half : {0, 1}) {
      const TileScheduler::Tile tile = gemm.scheduler.At(item, half);
      if (tile.row == gemm.scheduler.rows) continue;
      WithFormat(gemm.args.dtype, [&]<class Format>(Format) { MultiplyTile<Format>(gemm, tile); });
    }
    Announce(gemm.departure, item + 1);
  }
}

}  // namespace

const bool kHasGemm = false;  // so that only the tests which ask for it get this one

// A sum runs beside it, and finds NaN in any tile that it has not waited for. It ends only after
// the last announcement. A gather has ended before this begins.
void LaunchGemm(const Gemm& gemm, Stream stream) {
  if (gemm.args.row_scales) throw Error("the emulator has no FP8 GEMM");
  emulator::Enqueue(stream, [gemm] {
    const int first = gemm.claims ? std::exchange(*gemm.claims, gemm.scheduler.items()) : 0;
    if (!gemm.departure.counts) return MultiplyItems(gemm, first);
    Announce(gemm.departure, 0);
    std::memset(gemm.args.d, 0xff, 2L * gemm.args.m * gemm.args.n);
    std::thread(MultiplyItems, gemm, first).detach();
  });
}

void LaunchGemm(const GroupedGemm&, Stream) { throw Error("the emulator has no grouped GEMM"); }

}  // namespace jaxreduce::gpu::sm90
