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

// Where a tile starts.
struct Corner {
  int64_t top, left;

  __device__ __forceinline__ Corner(uint32_t tile, uint32_t tile_cols)
      : top(int64_t{tile / tile_cols} * kBlock), left(int64_t{tile % tile_cols} * kBlock) {}
  // The first row and column of this thread's patch.
  __device__ __forceinline__ int64_t row() const { return top + patch_row(); }
  __device__ __forceinline__ int64_t col() const { return left + patch_col(); }
  // How many of the patch's rows a matrix has; possibly fewer than none.
  __device__ __forceinline__ int rows_in(const Matrix& matrix) const {
    return max(min(matrix.rows - top, int64_t{kBlock}), int64_t{0}) - patch_row();
  }
};

// The largest magnitude of all threads. `warps` is shared memory that is not in use.
__device__ __forceinline__ float largest_of_block(float magnitude, float (&warps)[kTileWarps]) {
  magnitude = largest_of_lanes<32>(magnitude);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = magnitude;
  __syncthreads();
  return largest_of_lanes<kTileWarps>(warps[threadIdx.x % kTileWarps]);
}

// This thread's share of the largest entry of a column of FP32 values.
__device__ __forceinline__ float largest_entry(const Matrix& list) {
  float largest = 0;
  for (int64_t i = threadIdx.x; i < list.rows; i += kTileThreads) {
    largest = larger(largest, __ldcg(list.at<float>(i)));
  }
  return largest;
}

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

template <Type kType>
struct Patch {
  Octet<kType> lines[8];
  float scales[is_fp8(kType) ? 8 : 1];

  __device__ __forceinline__ void load(const Matrix& matrix, Corner corner) {
    const int64_t row = corner.row(), col = corner.col();
    const int count = col < matrix.cols ? corner.rows_in(matrix) : 0;
    if (count <= 0 || in_vectors<kType>(matrix, col)) {
      const char* at = vector_at<kType>(matrix, row, col);
#pragma unroll
      for (int i = 0; i < 8; ++i, at += matrix.row_stride * size_of(kType)) {
        lines[i] = i < count ? Octet<kType>::load(at) : Octet<kType>{};
      }
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) lines[i] = gather_octet<kType>(matrix, row + i, col);
    }
  }

  __device__ __forceinline__ void load_scales(const Operand& source, Corner corner) {
    if constexpr (is_fp8(kType)) {
      // Each of the 16 threads of these rows fetches one scale.
      const int64_t mine = corner.row() + threadIdx.x % 8;
      const bool inside = mine < source.data.rows && corner.left < source.data.cols;
      const float scale = inside ? __ldcg(source.scales.at(mine, corner.left / kBlock)) : 0.f;
#pragma unroll
      for (int i = 0; i < 8; ++i) scales[i] = __shfl_sync(~0u, scale, i, 8);
    }
  }

  __device__ __forceinline__ void clear_outside(const Matrix& matrix, Corner corner) {
    const int rows = corner.rows_in(matrix), cols = min(matrix.cols - corner.col(), int64_t{8});
    if (rows >= 8 && cols == 8) return;
#pragma unroll
    for (int row = 0; row < 8; ++row) {
      lines[row] =
          Octet<kType>::from([&](int i) { return row < rows && i < cols ? lines[row][i] : 0.f; });
    }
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
    if constexpr (size_of(kType) == 2) {
      uint32_t pair = 0;
#pragma unroll
      for (int i = 0; i < 32; ++i) pair = larger_pair<kType>(pair, lines[i / 4].words[i % 4]);
      const float2 both = unpack_pair<kType>(pair);
      return larger(fabsf(both.x), both.y);
    } else {
      float result = 0;
#pragma unroll
      for (int i = 0; i < 64; ++i) result = larger(result, (*this)(i / 8, i % 8));
      return result;
    }
  }

  __device__ __forceinline__ void measure(LineMaxima& maxima) const {
    float of_cols[8] = {};
#pragma unroll
    for (int row = 0; row < 8; ++row) {
      float of_row = 0;
#pragma unroll
      for (int col = 0; col < 8; ++col) {
        of_row = larger(of_row, (*this)(row, col));
        of_cols[col] = larger(of_cols[col], (*this)(row, col));
      }
      of_row = largest_of_lanes<16>(of_row);
      if (patch_col() == 0) maxima.rows[patch_row() + row] = of_row;
    }
    maxima.cols.put(of_cols, larger);
  }
};

}  // namespace fp8overlap
