// Describes matrices to TMA.
#pragma once

#include "cuda/runtime.h"
#include "host/matrix.h"

namespace fp8overlap::sm90 {

// A box's rows are 128 or 64 bytes long, and swizzled in shared memory.
inline CUtensorMap tensor_map(const Matrix& matrix, uint32_t box_rows, uint32_t box_cols) {
  const int size = size_of(matrix.type);
  const cuuint64_t extents[] = {cuuint64_t(matrix.cols), cuuint64_t(matrix.rows)};
  const cuuint64_t strides[] = {cuuint64_t(matrix.leading_bytes())};
  const cuuint32_t box[] = {box_cols, box_rows}, steps[] = {1, 1};
  CUtensorMap map;
  check(driver().cuTensorMapEncodeTiled(
            &map, size == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 2,
            matrix.data, extents, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
            box_cols * size == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
            CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a matrix to TMA");
  return map;
}

// For an operand whose columns count bytes, whatever its type. A box is 128 bytes wide.
inline CUtensorMap byte_map(Matrix matrix, uint32_t box_rows) {
  matrix.type = Type::kE4M3;
  return tensor_map(matrix, box_rows, kBlock);
}

}  // namespace fp8overlap::sm90
