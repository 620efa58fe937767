// A 128 x 128 tile of any matrix in the registers of a block, 8 x 8 values a thread.
#pragma once

#include "kernels/numbers.cuh"

namespace fp8overlap {

constexpr int kTileThreads = 256;
constexpr int kTileWarps = kTileThreads / 32;
template <Type kType>
constexpr int kBlocksPerSm = kType == Type::kFP32 ? 2 : 4;

// The first of this thread's eight rows and eight columns within the tile.
__device__ __forceinline__ int patch_row() { return threadIdx.x / 16 * 8; }
__device__ __forceinline__ int patch_col() { return threadIdx.x % 16 * 8; }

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

// The largest magnitude of each row and column of a tile. Valid after a barrier.
struct LineMaxima {
  float rows[kBlock];
  alignas(16) float cols[kTileWarps][kBlock];

  __device__ __forceinline__ float of_col(int col) const {
    float largest = 0;
#pragma unroll
    for (int warp = 0; warp < kTileWarps; ++warp) largest = larger(largest, cols[warp][col]);
    return largest;
  }
};

// Eight values with any strides; those outside the matrix are zero.
template <Type kType>
__device__ __noinline__ Octet<kType> gather_octet(const Matrix& matrix, int64_t row, int64_t col) {
  using Bits = std::conditional_t<is_fp8(kType), uint8_t,
                                  std::conditional_t<kType == Type::kFP32, uint32_t, uint16_t>>;
  constexpr int kPerWord = 4 / sizeof(Bits);
  Octet<kType> octet{};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (row >= matrix.rows || col + i >= matrix.cols) break;
    const uint32_t bits = *matrix.at<Bits>(row, col + i);
    octet.words[i / kPerWord] |= bits << (i % kPerWord * 8 * sizeof(Bits));
  }
  return octet;
}

template <Type kType>
struct Patch {
  Octet<kType> lines[8];
  float scales[is_fp8(kType) ? 8 : 1];

  // `top` and `left` are the tile's.
  __device__ __forceinline__ Patch(const Operand& source, int64_t top, int64_t left) {
    const Matrix& matrix = source.data;
    const int64_t row = top + patch_row(), col = left + patch_col();
    const int64_t row_bytes = matrix.row_stride * size_of(kType);
    const bool in_vectors =
        matrix.col_stride == 1 &&
        (reinterpret_cast<uintptr_t>(matrix.data) | row_bytes) % alignof(Octet<kType>) == 0;
    if (in_vectors && row + 8 <= matrix.rows && col + 8 <= matrix.cols) {
      const char* at = matrix.data + row * row_bytes + col * size_of(kType);
#pragma unroll
      for (int i = 0; i < 8; ++i) lines[i] = Octet<kType>::load(at + i * row_bytes);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) lines[i] = gather_octet<kType>(matrix, row + i, col);
    }
    if constexpr (is_fp8(kType)) {
      // Each of the 16 threads of these rows fetches one scale.
      const int64_t mine = row + threadIdx.x % 8;
      const bool inside = mine < matrix.rows && left < matrix.cols;
      const float scale = inside ? __ldcg(source.scales.at(mine, left / kBlock)) : 0.f;
#pragma unroll
      for (int i = 0; i < 8; ++i) scales[i] = __shfl_sync(~0u, scale, i, 8);
    }
  }

  // Makes the compiler unpack the values again where they are next used. Keeping all 64 unpacked
  // would cost the registers that let several blocks share an SM.
  __device__ __forceinline__ void forget_values() {
#pragma unroll
    for (auto& line : lines) {
#pragma unroll
      for (uint32_t& word : line.words) asm volatile("" : "+r"(word));
    }
  }

  __device__ __forceinline__ float operator()(int row, int col) const {
    if constexpr (is_fp8(kType)) {
      return lines[row][col] * scales[row];
    } else {
      return lines[row][col];
    }
  }

  __device__ __forceinline__ float largest() const {
    float result = 0;
#pragma unroll
    for (int i = 0; i < 64; ++i) result = larger(result, (*this)(i / 8, i % 8));
    return result;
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
#pragma unroll
    for (float& of_col : of_cols) of_col = larger(of_col, __shfl_xor_sync(~0u, of_col, 16));
    if (threadIdx.x % 32 < 16) {
      auto* at = reinterpret_cast<float4*>(&maxima.cols[threadIdx.x / 32][patch_col()]);
      at[0] = {of_cols[0], of_cols[1], of_cols[2], of_cols[3]};
      at[1] = {of_cols[4], of_cols[5], of_cols[6], of_cols[7]};
    }
  }
};

}  // namespace fp8overlap
