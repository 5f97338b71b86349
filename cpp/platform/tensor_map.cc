#include "platform/tensor_map.h"

#include <cuda.h>

#include "platform/error.h"
#include "platform/runtime.h"

namespace jaxreduce::gpu {

TensorMap MakeTensorMap(const Stack& stack, Box box) {
  static const auto encode =
      DriverFunction<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const auto [data, columns, rows, layers, rows_between_layers] = stack;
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
  CUtensorMap map;
  const CUresult status =
      encode(&map, type, 3, const_cast<void*>(data), shape, strides, box_shape, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw Error("the driver refuses a matmul's operand: error ", status);
  return BitCast<TensorMap>(map);
}

}  // namespace jaxreduce::gpu
