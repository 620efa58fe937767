#include "kernels/sm90/tensor_map.h"

#include <array>
#include <memory>

#include "cuda/driver.h"
#include "host/hash.h"

namespace fp8overlap::sm90 {
namespace {

CUtensorMap encode(const Matrix& matrix, uint32_t box_rows, uint32_t box_cols) {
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

}  // namespace

// A map is a function of these arguments alone, so each thread keeps the latest ones.
CUtensorMap tensor_map(const Matrix& matrix, uint32_t box_rows, uint32_t box_cols) {
  using Key = std::array<int64_t, 7>;
  struct Slot {
    CUtensorMap map;
    Key key;
  };
  constexpr int kSlotBits = 9;
  thread_local const auto slots = std::make_unique<Slot[]>(1 << kSlotBits);
  const Key key{reinterpret_cast<int64_t>(matrix.data),
                matrix.rows,
                matrix.cols,
                matrix.leading_bytes(),
                size_of(matrix.type),
                box_rows,
                box_cols};
  Slot& slot = slots[hash_of(key) >> (64 - kSlotBits)];
  if (slot.key != key) slot = {encode(matrix, box_rows, box_cols), key};
  return slot.map;
}

}  // namespace fp8overlap::sm90
