// Matrices as kernels and launchers see them.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define FO_ANYWHERE __host__ __device__ __forceinline__
#else
#define FO_ANYWHERE inline
#endif

namespace fp8overlap {

constexpr int kMaxRanks = 32;
constexpr int kBlock = 128;  // Side of a scale block.

// The numbers are those of Type in _schedule/memory.py.
enum class Type : int32_t { kE4M3, kE5M2, kBF16, kFP16, kFP32, kInt32, kInt64 };
enum class Scaling : int32_t { kNone, kTensor, kRow, k1x128, k128x128 };

FO_ANYWHERE constexpr int size_of(Type type) {
  return type == Type::kInt64 ? 8 : type >= Type::kFP32 ? 4 : type >= Type::kBF16 ? 2 : 1;
}
FO_ANYWHERE constexpr bool is_fp8(Type type) { return size_of(type) == 1; }
FO_ANYWHERE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
FO_ANYWHERE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// The region of a matrix that a step does without.
constexpr int16_t kAbsent = -1;
// OWN and EVERY of _schedule/memory.py.
constexpr int16_t kOwnRank = -1, kEveryRank = -2;

// Strides are in elements. Until it is bound (binding.h), `data` is an offset into `region`.
struct Matrix {
  char* data = nullptr;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t row_stride = 0;
  int64_t col_stride = 1;
  Type type = Type::kFP32;
  int16_t region = kAbsent;
  int16_t rank = kOwnRank;

  FO_ANYWHERE explicit operator bool() const { return region != kAbsent; }
  FO_ANYWHERE bool empty() const { return rows == 0 || cols == 0; }
  FO_ANYWHERE bool column_major() const { return col_stride != 1; }
  FO_ANYWHERE int64_t leading() const { return column_major() ? col_stride : row_stride; }
  FO_ANYWHERE int64_t leading_bytes() const { return leading() * size_of(type); }
  // Bytes of one row, or of one column if those are contiguous.
  FO_ANYWHERE int64_t line_bytes() const { return (column_major() ? rows : cols) * size_of(type); }

  template <typename T>
  FO_ANYWHERE T* at(int64_t row, int64_t col = 0) const {
    return reinterpret_cast<T*>(data + (row * row_stride + col * col_stride) * size_of(type));
  }
  FO_ANYWHERE Matrix take_rows(int64_t start, int64_t count) const {
    return {at<char>(start), count, cols, row_stride, col_stride, type, region, rank};
  }
};

struct Scales {
  float* data = nullptr;
  int64_t row_stride = 0;
  int64_t col_stride = 0;
  Scaling scaling = Scaling::kNone;
  int16_t region = kAbsent;

  FO_ANYWHERE bool blockwise() const { return scaling >= Scaling::k1x128; }

  // The scale of the elements in `row` and in column block `block`.
  FO_ANYWHERE float* at(int64_t row, int64_t block = 0) const {
    if (scaling == Scaling::kTensor) return data;
    if (scaling == Scaling::k128x128) row /= kBlock;
    return data + row * row_stride + (blockwise() ? block * col_stride : 0);
  }
};

struct Operand {
  Matrix data;
  Scales scales;
};

}  // namespace fp8overlap
