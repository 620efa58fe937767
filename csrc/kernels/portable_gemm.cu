// An FP8 GEMM on mma.sync, for every scaling and every GPU from Ada on. It serves what cuBLASLt
// lacks: row and block scales outside Hopper, the last one to three rows of a block-scaled GEMM,
// and problems for which no algorithm is on offer. A warp computes 32 x 32 outputs from operands
// that it reads straight from global memory.
#include "kernels/gemm_helpers.h"
#include "kernels/launch.cuh"
#include "kernels/numbers.cuh"

namespace fp8overlap {
namespace {

constexpr int kWarpSide = 32;
constexpr int kBlockSide = 2 * kWarpSide;
constexpr int kThreads = 128;

#define FO_MMA(types)                                                        \
  asm("mma.sync.aligned.m16n8k32.row.col.f32." types                         \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(weight.x), "r"(weight.y))

template <Type kX, Type kWeight>
__device__ __forceinline__ void mma(float (&d)[4], uint2 upper, uint2 lower, uint2 weight) {
  if constexpr (kX == Type::kE5M2) {
    FO_MMA("e5m2.e4m3");
  } else if constexpr (kWeight == Type::kE5M2) {
    FO_MMA("e4m3.e5m2");
  } else {
    FO_MMA("e4m3.e4m3");
  }
}
#undef FO_MMA

// A lane's quarter of one scale block of a row. A sum may take its terms in any order, so it does
// not matter which columns those are, as long as both operands use the same.
struct Strip {
  uint2 pieces[4];

  __device__ __forceinline__ void load(const Matrix& matrix, int64_t row, int64_t block) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t col = block * kBlock + half * 64 + threadIdx.x % 4 * 16;
      const bool inside = row < matrix.rows && col < matrix.cols;
      const uint4 bytes = inside ? *matrix.at<uint4>(row, col) : uint4{};
      pieces[2 * half] = {bytes.x, bytes.y};
      pieces[2 * half + 1] = {bytes.z, bytes.w};
    }
  }
};

__device__ __forceinline__ float scale_of(const Operand& operand, int64_t row, int64_t block) {
  return row < operand.data.rows ? *operand.scales.at(row, block) : 0.f;
}

template <Type kX, Type kWeight>
__global__ void __launch_bounds__(kThreads)
    multiply(const __grid_constant__ PortableGemmParams params) {
  wait_for_prerequisites();
  const Operand &x = params.x, &weight = params.weight;
  const Matrix& out = params.out;
  const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
  const uint32_t block_cols = ceil_div(out.cols, kBlockSide);
  const int64_t top =
      params.first_row + int64_t{blockIdx.x / block_cols} * kBlockSide + warp / 2 * kWarpSide;
  const int64_t left = int64_t{blockIdx.x % block_cols} * kBlockSide + warp % 2 * kWarpSide;
  if (top >= out.rows || left >= out.cols) return;

  // sums[i][j] are the two columns from left + 8 j + pair of row top + 8 i + group.
  float2 sums[4][4] = {};
  for (int64_t block = 0; block * kBlock < x.data.cols; ++block) {
    Strip rows[4], cols[4];
    float row_scales[4];
    float2 col_scales[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      rows[i].load(x.data, top + 8 * i + group, block);
      cols[i].load(weight.data, left + 8 * i + group, block);
      row_scales[i] = scale_of(x, top + 8 * i + group, block);
      col_scales[i] = {scale_of(weight, left + 8 * i + pair, block),
                       scale_of(weight, left + 8 * i + pair + 1, block)};
    }
#pragma unroll
    for (int tile = 0; tile < 8; ++tile) {
      const int i = tile / 4 * 2, j = tile % 4;
      float part[4] = {};
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        mma<kX, kWeight>(part, rows[i].pieces[k], rows[i + 1].pieces[k], cols[j].pieces[k]);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        sums[i + half][j].x += part[2 * half] * row_scales[i + half] * col_scales[j].x;
        sums[i + half][j].y += part[2 * half + 1] * row_scales[i + half] * col_scales[j].y;
      }
    }
  }

  with_wide_type(out.type, [&](auto type) {
#pragma unroll
    for (int tile = 0; tile < 16; ++tile) {
      const int64_t row = top + tile / 4 * 8 + group, col = left + tile % 4 * 8 + pair;
      if (row >= out.rows || col >= out.cols) continue;
      char* at = out.at<char>(row, col);
      const float2 sum = sums[tile / 4][tile % 4];
      const float2 bias =
          params.bias ? load_pair<type()>(params.bias + col * size_of(type())) : float2{};
      const float2 old = params.accumulate ? load_pair<type()>(at) : float2{};
      store_pair<type()>(at, sum.x + bias.x + old.x, sum.y + bias.y + old.y);
    }
  });
}

}  // namespace

void launch_portable_gemm(const PortableGemmParams& params, cudaStream_t stream) {
  const int64_t blocks = ceil_div(params.out.rows - params.first_row, kBlockSide) *
                         ceil_div(params.out.cols, kBlockSide);
  const auto kernel = params.x.data.type == Type::kE5M2        ? multiply<Type::kE5M2, Type::kE4M3>
                      : params.weight.data.type == Type::kE5M2 ? multiply<Type::kE4M3, Type::kE5M2>
                                                               : multiply<Type::kE4M3, Type::kE4M3>;
  launch(kernel, "multiplying with the portable kernel", {dim3(blocks), kThreads}, stream, params);
}

}  // namespace fp8overlap
