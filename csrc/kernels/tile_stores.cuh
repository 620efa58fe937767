// Writes a tile from the registers of a block: as it lies, or transposed.
#pragma once

#include "kernels/tile.cuh"

namespace fp8overlap {

// Eight values of either FP8 type.
using Bytes = Octet<Type::kE4M3>;

template <Type kType, typename Value>
__device__ __forceinline__ Bytes bytes_of(Value value) {
  const auto octet = Octet<kType>::from(value);
  return {octet.words[0], octet.words[1]};
}

// Writes a patch. `row_at(i)` gives its i-th row, and `advance()` rotates its rows.
template <Type kType, typename RowAt, typename Advance>
__device__ __forceinline__ void store_rows(const Matrix& out, Corner corner, RowAt row_at,
                                           Advance advance) {
  if (corner.rows_in(out) >= 8 && in_vectors<kType>(out, corner.col())) {
    char* at = vector_at<kType>(out, corner.row(), corner.col());
#pragma unroll
    for (int i = 0; i < 8; ++i, at += out.row_stride * size_of(kType)) row_at(i).store(at);
  } else if (corner.rows_in(out) > 0 && corner.cols_in(out) > 0) {
#pragma unroll 1
    for (int i = 0; i < 8; ++i, advance())
      store_singly(row_at(0), out, corner.row() + i, corner.col());
  }
}

__device__ __forceinline__ void store_rowwise(Bytes (&rows)[8], const Matrix& out, Corner corner) {
  store_rows<Type::kE4M3>(out, corner, [&](int i) { return rows[i]; }, [&] { rotate(rows); });
}

// Into a 16- or 32-bit matrix.
template <Type kSource>
__device__ __forceinline__ void store_wide(Patch<kSource>& patch, const Matrix& out,
                                           Corner corner) {
  with_wide_type(out.type, [&](auto type) {
    constexpr Type kTarget = type();
    const auto row_at = [&](int row) {
      return Octet<kTarget>::from([&](int i) { return patch(row, i); });
    };
    patch.forget_values();
    store_rows<kTarget>(out, corner, row_at, [&] { patch.rotate_rows(); });
  });
}

// An FP8 tile in shared memory, column by column. It is swizzled against bank conflicts.
class Transposed {
 public:
  // One column of this thread's patch.
  __device__ __forceinline__ void put_col(int col, Bytes bytes) {
    lines_[patch_col() + col][(patch_row() ^ patch_col()) / 8] = {bytes.words[0], bytes.words[1]};
  }

  // The whole patch, from its rows: as four squares of 4 x 4 bytes.
  __device__ __forceinline__ void put_rows(const Bytes (&rows)[8]) {
#pragma unroll
    for (int col = 0; col < 8; ++col) {
      Bytes bytes;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        // Two rows' bytes in turn, from this column and its neighbour.
        const auto pairs = [&](int row) {
          return __byte_perm(rows[4 * half + row].words[col / 4],
                             rows[4 * half + row + 1].words[col / 4], col & 2 ? 0x7362 : 0x5140);
        };
        bytes.words[half] = __byte_perm(pairs(0), pairs(2), col & 1 ? 0x7632 : 0x5410);
      }
      put_col(col, bytes);
    }
  }

  // Waits for all threads' patches. The rows of `out` are whole, aligned vectors of 16 bytes.
  __device__ __forceinline__ void store(const Matrix& out, Corner corner) const {
    constexpr int kLinesAtOnce = kTileThreads / 8;
    const int vector = opaque(threadIdx.x) % 8, first = opaque(threadIdx.x) / 8;
    const bool inside = 16 * vector < clamped(out.cols - corner.top(), kBlock);
    const int count = inside ? clamped(out.rows - corner.left(), kBlock) : 0;
    char* at = vector_at<Type::kE4M3>(out, corner.left() + first, corner.top() + 16 * vector);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kBlock; i += kLinesAtOnce, at += kLinesAtOnce * out.row_stride) {
      const int line = first + i, swizzle = line / 8;
      uint4 bytes = reinterpret_cast<const uint4*>(lines_[line])[vector ^ swizzle / 2];
      if (first / 8 % 2) bytes = {bytes.z, bytes.w, bytes.x, bytes.y};
      if (line < count) *reinterpret_cast<uint4*>(at) = bytes;
    }
  }

 private:
  alignas(16) uint2 lines_[kBlock][kBlock / 8];
};

}  // namespace fp8overlap
