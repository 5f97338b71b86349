// A row-major matrix in global memory, which the TMA unit moves in boxes. A load gives zeros for
// what lies outside the matrix, and a store skips that.
#pragma once

#include <cuda.h>

#include <cute/arch/copy_sm90.hpp>

#include "platform/runtime.h"

namespace jaxreduce::gpu::sm90 {

// In shared memory, a box is row-major. Rows of 64 or 128 bytes are swizzled.
struct Box {
  int rows, columns, value_bytes;

  constexpr int row_bytes() const { return columns * value_bytes; }
  constexpr int bytes() const { return rows * row_bytes(); }

  // Where a byte of a row lies.
  constexpr int Offset(int row, int byte) const {
    const int plain = row * row_bytes() + byte;
    return row_bytes() > 128 ? plain : plain ^ (plain >> 3 & (row_bytes() - 16));
  }
};

class Matrix {
 public:
  // Its parts are `layers` matrices, one after the other.
  static Matrix Stacked(const void* data, int layers, int rows, int columns, Box box) {
    return {data, box, columns, rows, layers, /*rows_between_layers=*/rows};
  }

  // Its part i is made of the first i rows. The TMA unit clips only at fixed bounds, so it gets a
  // stack in which layer i is the box's height of rows that end before row i.
  static Matrix Ragged(const void* data, int rows, int columns, Box box) {
    const auto start =
        reinterpret_cast<uintptr_t>(data) - 1L * box.rows * columns * box.value_bytes;
    return {reinterpret_cast<void*>(start), box, columns, box.rows, rows + 1L, 1};
  }

  __device__ void Prefetch() const { cute::prefetch_tma_descriptor(&map_); }

 private:
  friend struct Part;

  Matrix(const void* data, Box box, int64_t columns, int64_t rows, int64_t layers,
         int64_t rows_between_layers) {
    static const auto encode =
        DriverFunction<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
    const cuuint64_t row_bytes = columns * box.value_bytes;
    const cuuint64_t shape[] = {cuuint64_t(columns), cuuint64_t(rows), cuuint64_t(layers)};
    const cuuint64_t strides[] = {row_bytes, rows_between_layers * row_bytes};
    const cuuint32_t box_shape[] = {cuuint32_t(box.columns), cuuint32_t(box.rows), 1};
    const cuuint32_t steps[] = {1, 1, 1};
    const auto type = box.value_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                      : box.value_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                             : CU_TENSOR_MAP_DATA_TYPE_UINT32;
    const auto swizzle = box.row_bytes() == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                         : box.row_bytes() == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                 : CU_TENSOR_MAP_SWIZZLE_NONE;
    const CUresult status =
        encode(&map_, type, 3, const_cast<void*>(data), shape, strides, box_shape, steps,
               CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
               CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS)
      throw Error("the driver refuses a matmul's operand: error ", status);
  }

  CUtensorMap map_;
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
