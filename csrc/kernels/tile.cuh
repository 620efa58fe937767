// A 128 x 128 tile of any matrix in the registers of a block, 8 x 8 values a thread.
#pragma once

#include "kernels/octets.cuh"

namespace fp8overlap {

constexpr int kTileThreads = 256;
constexpr int kTileWarps = kTileThreads / 32;

// A value that the compiler cannot see through. What follows from it is worked out where it is
// used, and not ahead of a loop over tiles, where it would take registers from the tile.
__device__ __forceinline__ unsigned opaque(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

// The first of this thread's eight rows and eight columns within the tile.
__device__ __forceinline__ int patch_row() { return opaque(threadIdx.x) / 16 * 8; }
__device__ __forceinline__ int patch_col() { return opaque(threadIdx.x) % 16 * 8; }

// The tiles that cover a matrix, row by row.
struct Tiles {
  uint32_t cols, count;
};

// Where a tile starts.
struct Corner {
  uint32_t tile_row, tile_col;

  __device__ __forceinline__ static Corner of(uint32_t tile, Tiles tiles) {
    return {tile / tiles.cols, tile % tiles.cols};
  }
  __device__ __forceinline__ int64_t top() const { return int64_t{tile_row} * kBlock; }
  __device__ __forceinline__ int64_t left() const { return int64_t{tile_col} * kBlock; }
  // The first row and column of this thread's patch.
  __device__ __forceinline__ int64_t row() const { return top() + patch_row(); }
  __device__ __forceinline__ int64_t col() const { return left() + patch_col(); }
  // How many of the patch's rows a matrix has; possibly more than all, or fewer than none.
  __device__ __forceinline__ int rows_in(const Matrix& matrix) const {
    return clamped(matrix.rows - top(), kBlock) - patch_row();
  }
  __device__ __forceinline__ int cols_in(const Matrix& matrix) const {
    return clamped(matrix.cols - left(), kBlock) - patch_col();
  }
};

// Magnitudes order as their bits do.
__device__ __forceinline__ float largest_of_warp(float magnitude) {
  return __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(magnitude)));
}

__device__ __forceinline__ void put_largest_of_warp(float magnitude, float (&warps)[kTileWarps]) {
  magnitude = largest_of_warp(magnitude);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = magnitude;
}

// The largest magnitude of all threads. `warps` is shared memory that is not in use.
__device__ __forceinline__ float largest_of_block(float magnitude, float (&warps)[kTileWarps]) {
  put_largest_of_warp(magnitude, warps);
  __syncthreads();
  return largest_of_warp(warps[threadIdx.x % kTileWarps]);
}

// This thread's share of a short column of FP32 magnitudes. The constructor only starts the loads,
// so that they can travel with a tile's.
class Entries {
 public:
  Entries() = default;
  __device__ __forceinline__ explicit Entries(const Matrix& list) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = load(list, i * kTileThreads + threadIdx.x);
  }

  __device__ __forceinline__ float largest(const Matrix& list) const {
    float largest = 0;
    for (float entry : held_) largest = larger(largest, entry);
#pragma unroll 1
    for (int first = kHeld * kTileThreads; first < static_cast<int>(list.rows);
         first += kTileThreads) {
      largest = larger(largest, load(list, first + threadIdx.x));
    }
    return largest;
  }

 private:
  static constexpr int kHeld = 3;

  __device__ __forceinline__ static float load(const Matrix& list, int row) {
    const float* entries = reinterpret_cast<const float*>(list.data);
    return row < static_cast<int>(list.rows) ? entries[row * static_cast<int>(list.row_stride)]
                                             : 0.f;
  }

  float held_[kHeld];
};

__device__ __forceinline__ void raise_to(float* known, float magnitude) {
  atomicMax(reinterpret_cast<unsigned*>(known), __float_as_uint(magnitude));
}

// A value for each column of a tile from each warp, whose half-warps both hold all columns.
struct WarpRows {
  alignas(16) float values[kTileWarps][kBlock];

  template <typename Combine>
  __device__ __forceinline__ void put(float (&of_cols)[8], Combine combine) {
#pragma unroll
    for (float& of_col : of_cols) of_col = combine(of_col, __shfl_xor_sync(~0u, of_col, 16));
    if (threadIdx.x % 32 < 16) {
      auto* at = reinterpret_cast<float4*>(&values[threadIdx.x / 32][patch_col()]);
      at[0] = {of_cols[0], of_cols[1], of_cols[2], of_cols[3]};
      at[1] = {of_cols[4], of_cols[5], of_cols[6], of_cols[7]};
    }
  }

  // Valid after a barrier.
  template <typename Combine>
  __device__ __forceinline__ float get(int col, Combine combine) const {
    float result = values[0][col];
#pragma unroll
    for (int warp = 1; warp < kTileWarps; ++warp) result = combine(result, values[warp][col]);
    return result;
  }
};

// The largest magnitude of each row and column of a tile. Valid after a barrier.
struct LineMaxima {
  float rows[kBlock];
  WarpRows cols;

  __device__ __forceinline__ float of_col(int col) const { return cols.get(col, larger); }
};

// The largest of the 16 threads' values for row `threadIdx.x / 2 % 8` of their patches. In each
// round a thread gives away half of its rows.
__device__ __forceinline__ float largest_across_patches(float (&of_rows)[8]) {
#pragma unroll
  for (int kept = 4; kept; kept /= 2) {
    const bool upper = threadIdx.x & 2 * kept;
#pragma unroll
    for (int i = 0; i < kept; ++i) {
      const float given = upper ? of_rows[i] : of_rows[i + kept];
      const float mine = upper ? of_rows[i + kept] : of_rows[i];
      of_rows[i] = larger(mine, __shfl_xor_sync(~0u, given, 2 * kept));
    }
  }
  return largest_of_lanes<2>(of_rows[0]);
}

// Moves each row up by one, and the first to the end. A loop that is not unrolled needs this, since
// registers cannot be indexed.
template <typename Row>
__device__ __forceinline__ void rotate(Row (&rows)[8]) {
  const Row first = rows[0];
#pragma unroll
  for (int i = 0; i < 7; ++i) rows[i] = rows[i + 1];
  rows[7] = first;
}

template <Type kType>
struct Patch {
  Octet<kType> lines[8];
  float scales[is_fp8(kType) ? 8 : 1];

  __device__ __forceinline__ void load(const Matrix& matrix, Corner corner) {
    const int64_t row = corner.row(), col = corner.col();
    const int count = corner.cols_in(matrix) > 0 ? corner.rows_in(matrix) : 0;
    const bool whole = in_vectors<kType>(matrix, col);
    *this = {};
    if (count > 0 && !whole) {
#pragma unroll 1
      for (int i = 0; i < 8; ++i) {
        lines[0] = load_singly<kType>(matrix, row + i, col);
        rotate(lines);
      }
    }
    const char* at = vector_at<kType>(matrix, row, col);
#pragma unroll
    for (int i = 0; i < 8; ++i, at += matrix.row_stride * size_of(kType)) {
      if (whole && i < count) lines[i] = Octet<kType>::load(at);
    }
  }

  // The i-th line comes from the `row` of the i-th of eight adjacent lanes. It is zero if that is
  // negative.
  __device__ __forceinline__ void gather(const Matrix& matrix, int row, int64_t col) {
    const bool whole = in_vectors<kType>(matrix, col);
    *this = {};
    if (__any_sync(~0u, !whole && col < matrix.cols)) {
#pragma unroll 1
      for (int i = 0; i < 8; ++i) {
        const int from = __shfl_sync(~0u, row, i, 8);
        if (from >= 0) lines[0] = load_singly<kType>(matrix, from, col);
        rotate(lines);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int from = __shfl_sync(~0u, row, i, 8);
      if (whole && from >= 0) lines[i] = Octet<kType>::load(vector_at<kType>(matrix, from, col));
    }
  }

  __device__ __forceinline__ void load_scales(const Operand& source, Corner corner) {
    if constexpr (is_fp8(kType)) {
      // Each of the 16 threads of these rows fetches one scale.
      const int64_t mine = corner.row() + threadIdx.x % 8;
      const bool inside = mine < source.data.rows && corner.left() < source.data.cols;
      const float scale = inside ? __ldcg(source.scales.at(mine, corner.tile_col)) : 0.f;
#pragma unroll
      for (int i = 0; i < 8; ++i) scales[i] = __shfl_sync(~0u, scale, i, 8);
    }
  }

  __device__ __forceinline__ void clear_outside(const Matrix& matrix, Corner corner) {
    const int rows = corner.rows_in(matrix), cols = corner.cols_in(matrix);
    if (rows >= 8 && cols >= 8) return;
#pragma unroll
    for (int row = 0; row < 8; ++row) {
      lines[row] =
          Octet<kType>::from([&](int i) { return row < rows && i < cols ? lines[row][i] : 0.f; });
    }
  }

  __device__ __forceinline__ void rotate_rows() {
    rotate(lines);
    if constexpr (is_fp8(kType)) rotate(scales);
  }

  __device__ __forceinline__ void forget_values() {
#pragma unroll
    for (auto& line : lines) line.forget_values();
  }

  __device__ __forceinline__ float operator()(int row, int col) const {
    if constexpr (is_fp8(kType)) {
      return lines[row][col] * scales[row];
    } else {
      return lines[row][col];
    }
  }

  __device__ __forceinline__ float largest() const {
    if constexpr (!is_fp8(kType)) {
      return largest_of(lines);
    } else {
      float result = 0;
#pragma unroll
      for (int i = 0; i < 64; ++i) result = larger(result, (*this)(i / 8, i % 8));
      return result;
    }
  }

  __device__ __forceinline__ void measure(LineMaxima& maxima) const {
    float of_rows[8] = {}, of_cols[8] = {};
    if constexpr (size_of(kType) == 2) {
      Octet<kType> all = lines[0];
#pragma unroll
      for (int row = 0; row < 8; ++row) {
        uint32_t pair = lines[row].words[0];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (i) pair = larger_pair<kType>(pair, lines[row].words[i]);
          if (row) all.words[i] = larger_pair<kType>(all.words[i], lines[row].words[i]);
        }
        of_rows[row] = largest_of_pair<kType>(pair);
      }
#pragma unroll
      for (int col = 0; col < 8; ++col) of_cols[col] = fabsf(all[col]);
    } else {
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        const float value = (*this)(i / 8, i % 8);
        of_rows[i / 8] = larger(of_rows[i / 8], value);
        of_cols[i % 8] = larger(of_cols[i % 8], value);
      }
    }
    const float of_row = largest_across_patches(of_rows);
    if (threadIdx.x % 2) maxima.rows[threadIdx.x / 2] = of_row;
    maxima.cols.put(of_cols, larger);
  }
};

}  // namespace fp8overlap
