// Describes matrices to TMA.
#pragma once

#include "cuda/runtime.h"
#include "host/matrix.h"

namespace fp8overlap::sm90 {

// A box's rows are 128 or 64 bytes long, and swizzled in shared memory.
CUtensorMap tensor_map(const Matrix& matrix, uint32_t box_rows, uint32_t box_cols);

// For an operand whose columns count bytes, whatever its type. A box is 128 bytes wide.
inline CUtensorMap byte_map(Matrix matrix, uint32_t box_rows) {
  matrix.type = Type::kE4M3;
  return tensor_map(matrix, box_rows, kBlock);
}

}  // namespace fp8overlap::sm90
