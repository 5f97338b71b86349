// A row-major matrix in global memory, which the TMA unit moves in boxes. A load gives zeros for
// what lies outside the matrix, and a store skips that.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "platform/runtime.h"
#include "platform/tma.cuh"

namespace jaxreduce::gpu::sm90 {

class Matrix {
 public:
  // Its parts are `layers` matrices, one after the other.
  static Matrix Stacked(const void* data, int layers, int rows, int columns, Box box) {
    return {{data, columns, rows, layers}, box};
  }

  // Its part i is made of the first i rows. The TMA unit clips only at fixed bounds, so it gets a
  // stack in which layer i is the box's height of rows that end before row i.
  static Matrix Ragged(const void* data, int rows, int columns, Box box) {
    const auto start =
        reinterpret_cast<uintptr_t>(data) - 1L * box.rows * columns * box.value_bytes;
    return {{reinterpret_cast<void*>(start), columns, box.rows, rows + 1L, 1}, box};
  }

  __device__ void Prefetch() const { PrefetchTensorMap(map_); }

 private:
  friend struct Part;

  Matrix(const Stack& stack, Box box) : map_(MakeTensorMap(stack, box)) {}

  TensorMap map_;
};

// Its functions move the box that has this corner, whose x is a column and whose y is a row.
struct Part {
  const Matrix* matrix;
  int index;
  bool is_ragged;
  int first_row;  // if the matrix holds only the rows from that one on

  __device__ void Load(Box box, int2 corner, void* target, uint64_t* barrier) const {
    const auto [x, y, z] = Coordinates(box, corner);
    cute::SM90_TMA_LOAD_3D::copy(&matrix->map_, barrier, kCacheHint, target, x, y, z);
  }

  // Into both blocks of the cluster.
  __device__ void Multicast(Box box, int2 corner, void* target, uint64_t* barrier) const {
    const auto [x, y, z] = Coordinates(box, corner);
    cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&matrix->map_, barrier, 0b11, kCacheHint, target, x, y,
                                           z);
  }

  __device__ void Store(Box box, int2 corner, const void* source) const {
    const auto [x, y, z] = Coordinates(box, corner);
    cute::SM90_TMA_STORE_3D::copy(&matrix->map_, source, x, y, z);
  }

 private:
  static constexpr auto kCacheHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);

  __device__ int3 Coordinates(Box box, int2 corner) const {
    if (!is_ragged) return {corner.x, corner.y - first_row, index};
    const int inside = max(min(index - corner.y, box.rows), 0);
    return {corner.x, box.rows - inside, corner.y + inside};
  }
};

}  // namespace jaxreduce::gpu::sm90
