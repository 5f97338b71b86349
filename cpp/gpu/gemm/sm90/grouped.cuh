// The grouped schedule. A tile's m runs along the result's columns and its n along the rows, so a
// group of few rows takes a narrow instruction. Within a group, items are ordered as the dense
// ones.
#pragma once

#include <cuda/std/optional>

#include "gpu/gemm/gemm.h"
#include "gpu/gemm/sm90/groups.cuh"
#include "gpu/gemm/sm90/scales.cuh"

namespace jaxreduce::gpu::sm90 {

// Every thread makes one, before the cluster's first barrier.
template <GroupedProduct kProduct>
class Grouped {
 public:
  static constexpr bool kTransposed = true;
  static constexpr bool kIsGradient = kProduct == GroupedProduct::kWeightsGradient;
  static constexpr int kM = kGroupedColumns / 2, kN = kMostGroupedRows;
  static constexpr int kLeastN = kIsGradient ? 64 : 32;

  struct Params {
    Matrix lhs, rhs, result;
    GroupedGemm gemm;
  };

  template <class Loop, class Output>
  static Params Describe(const GroupedGemm& gemm) {
    const GroupedArgs& p = gemm.args;
    const Box box = Loop::A::box(), patch = Output::Patch(p.float32_result ? 4 : 2);
    const Matrix lhs = Matrix::Ragged(p.lhs, p.m, p.k, Loop::B::box());
    if constexpr (kIsGradient) {
      return {lhs, Matrix::Ragged(p.rhs, p.m, p.n, box),
              Matrix::Stacked(p.result, p.groups, p.k, p.n, patch), gemm};
    }
    return {lhs,
            kProduct == GroupedProduct::kForward ? Matrix::Stacked(p.rhs, p.groups, p.k, p.n, box)
                                                 : Matrix::Stacked(p.rhs, p.groups, p.n, p.k, box),
            Matrix::Ragged(p.result, p.m, p.n, patch), gemm};
  }

  __device__ explicit Grouped(const Params& params)
      : params_(params), p_(params.gemm.args), groups_(p_.sizes, p_.groups, p_.m) {
    if (threadIdx.x == 0) params.lhs.Prefetch(), params.rhs.Prefetch(), params.result.Prefetch();
  }

  __device__ int most_n() const { return params_.gemm.tile_rows; }
  __device__ bool has_float32_result() const { return p_.float32_result; }

  // For all threads of a warp.
  __device__ cuda::std::optional<Tile> Find(int item) {
    const int last_group = p_.groups - kIsGradient;
    const auto [group, rows, within] = groups_.Find(item, [&](int group, int rows) {
      return group <= last_group ? Order(kIsGradient ? p_.k : rows).items() : 0;
    });
    if (group > last_group) return {};
    const Span result_rows = kIsGradient ? Span{0, p_.k} : rows;
    const TileScheduler order = Order(result_rows.length);
    const auto [twice_pair, share] = order.At(within, 0);
    const int first = twice_pair * kM, end = rows.first + rows.length;
    const Span n = Share(result_rows, share, order.columns, kLeastN);
    return Tile{.m = Share({first, min(p_.n - first, 2 * kM)}, blockIdx.x % 2, 2, kWgmmaM),
                .n = n,
                .k = kIsGradient ? rows : Span{0, group < p_.groups ? p_.k : 0},
                .a = {&params_.rhs, kIsGradient ? end : group, kIsGradient},
                .b = {&params_.lhs, kIsGradient ? end : n.first + n.length, true},
                .c = {&params_.result, kIsGradient ? group : end, !kIsGradient}};
  }

  __device__ Scales<true> ScalesOf(const Tile& tile) const {
    return {p_.column_scales + int64_t{tile.a.index} * p_.n, p_.row_scales};
  }

  // No other kernel runs with this one.
  __device__ bool AwaitInput(const Tile&) const { return true; }
  __device__ void RunBeside() const {}
  __device__ void Announce(uint32_t, const auto&) const {}

 private:
  __device__ static int Covering(uint32_t length, uint32_t step) {
    return (length + step - 1) / step;
  }

  // Of the tiles of a result with that many rows. It is transposed as they are.
  __device__ TileScheduler Order(int rows) const {
    return {.order = RowOrder::kFromPivot,
            .rows = Covering(p_.n, kM),
            .columns = Covering(rows, most_n()),
            .band = params_.gemm.band};
  }

  // One of `count` nearly equal parts, which begin at multiples of `unit`.
  __device__ static Span Share(Span whole, int index, int count, int unit) {
    const int units = Covering(whole.length, unit), each = units / count, longer = units % count;
    const int first = (index * each + min(index, longer)) * unit;
    const int length = min((each + (index < longer)) * unit, whole.length - first);
    return {whole.first + first, max(length, 0)};
  }

  const Params& params_;
  const GroupedArgs& p_;
  Groups groups_;
};

}  // namespace jaxreduce::gpu::sm90
