// Reads and writes eight adjacent values of a matrix of any shape, strides and alignment. Values
// outside the matrix read as zero, and are not written.
#pragma once

#include "kernels/numbers.cuh"

namespace fp8overlap {

template <Type kType>
using BitsOf = std::conditional_t<is_fp8(kType), uint8_t,
                                  std::conditional_t<kType == Type::kFP32, uint32_t, uint16_t>>;

// A count, brought between 0 and `most`.
__device__ __forceinline__ int clamped(int64_t count, int most) {
  return count < 0 ? 0 : count > most ? most : static_cast<int>(count);
}

// The first column of this thread's n-th octet, where a block's threads share one row.
__device__ __forceinline__ int octet_col(int n) { return (n * blockDim.x + threadIdx.x) * 8; }

// Whether the octets that start in this column, a multiple of 8, are whole and aligned.
template <Type kType>
FO_ANYWHERE bool in_vectors(const Matrix& matrix, int64_t col) {
  const uintptr_t bits =
      reinterpret_cast<uintptr_t>(matrix.data) | matrix.row_stride * size_of(kType);
  return matrix.col_stride == 1 && bits % alignof(Octet<kType>) == 0 && col + 8 <= matrix.cols;
}

template <Type kType>
__device__ __forceinline__ char* vector_at(const Matrix& matrix, int64_t row, int64_t col) {
  return matrix.data + (row * matrix.row_stride + col) * size_of(kType);
}

template <Type kType>
__device__ __forceinline__ Octet<kType> load_singly(const Matrix& matrix, int64_t row,
                                                    int64_t col) {
  constexpr int kPerWord = 4 / size_of(kType);
  const int count = row < matrix.rows ? clamped(matrix.cols - col, 8) : 0;
  const auto* at = matrix.at<BitsOf<kType>>(row, col);
  Octet<kType> octet{};
#pragma unroll
  for (int i = 0; i < 8; ++i, at += matrix.col_stride) {
    const uint32_t bits = i < count ? *at : 0;
    octet.words[i / kPerWord] |= bits << (i % kPerWord * 8 * size_of(kType));
  }
  return octet;
}

template <Type kType>
__device__ __forceinline__ void store_singly(const Octet<kType>& octet, const Matrix& matrix,
                                             int64_t row, int64_t col) {
  constexpr int kPerWord = 4 / size_of(kType);
  const int count = row < matrix.rows ? clamped(matrix.cols - col, 8) : 0;
  auto* at = matrix.at<BitsOf<kType>>(row, col);
#pragma unroll
  for (int i = 0; i < 8; ++i, at += matrix.col_stride) {
    if (i < count) *at = octet.words[i / kPerWord] >> (i % kPerWord * 8 * size_of(kType));
  }
}

// The same as calls, for code that would otherwise hold many copies.
template <Type kType>
__device__ __noinline__ Octet<kType> gather_octet(const Matrix& matrix, int64_t row, int64_t col) {
  return load_singly<kType>(matrix, row, col);
}

template <Type kType>
__device__ __noinline__ void scatter_octet(Octet<kType> octet, const Matrix& matrix, int64_t row,
                                           int64_t col) {
  store_singly(octet, matrix, row, col);
}

template <Type kType>
__device__ __forceinline__ Octet<kType> load_octet(const Matrix& matrix, int64_t row, int64_t col) {
  if (row >= matrix.rows || col >= matrix.cols) return {};
  if (in_vectors<kType>(matrix, col)) return Octet<kType>::load(vector_at<kType>(matrix, row, col));
  return gather_octet<kType>(matrix, row, col);
}

// The row must be one of the matrix's.
template <Type kType>
__device__ __forceinline__ void store_octet(const Octet<kType>& octet, const Matrix& matrix,
                                            int64_t row, int64_t col) {
  if (in_vectors<kType>(matrix, col)) {
    octet.store(vector_at<kType>(matrix, row, col));
  } else if (col < matrix.cols) {
    scatter_octet(octet, matrix, row, col);
  }
}

using Floats = Octet<Type::kFP32>;

// The bits of an octet of any 16- or 32-bit type. Converting them would wait for the load, so
// `widen` does that when they are needed.
__device__ __forceinline__ Floats load_bits(const Matrix& matrix, int64_t row, int64_t col) {
  if (matrix.type == Type::kFP32) return load_octet<Type::kFP32>(matrix, row, col);
  const auto octet = load_octet<Type::kBF16>(matrix, row, col);
  return {octet.words[0], octet.words[1], octet.words[2], octet.words[3]};
}

__device__ __forceinline__ Floats widen(Floats bits, Type type) {
  with_wide_type(type, [&](auto tag) {
    if constexpr (tag() != Type::kFP32) {
      const Octet<tag()> octet{bits.words[0], bits.words[1], bits.words[2], bits.words[3]};
      bits = Floats::from([&](int i) { return octet[i]; });
    }
  });
  return bits;
}

// The same for one value. Its halves have registers of their own: a load into a register that
// another load has named waits for that one.
struct Element {
  uint32_t low = 0, high = 0;

  Element() = default;
  __device__ __forceinline__ Element(const Matrix& matrix, int64_t row, int64_t col) {
    const bool inside = row < matrix.rows && col < matrix.cols;
    const uint16_t* at = matrix.at<uint16_t>(row, col);
    if (inside) low = at[0];
    if (inside && matrix.type == Type::kFP32) high = at[1];
  }

  __device__ __forceinline__ float value(Type type) const {
    if (type == Type::kFP16) return unpack_pair<Type::kFP16>(low).x;
    return __uint_as_float(type == Type::kBF16 ? low << 16 : high << 16 | low);
  }
};

__device__ __forceinline__ Floats load_floats(const Matrix& matrix, int64_t row, int64_t col) {
  return widen(load_bits(matrix, row, col), matrix.type);
}

__device__ __forceinline__ void store_floats(const Floats& values, const Matrix& matrix,
                                             int64_t row, int64_t col) {
  with_wide_type(matrix.type, [&](auto type) {
    store_octet(Octet<type()>::from([&](int i) { return values[i]; }), matrix, row, col);
  });
}

}  // namespace fp8overlap
