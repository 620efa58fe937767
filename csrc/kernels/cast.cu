// Casts a matrix to FP8, straight and transposed in one pass, in any scaling. A block takes one
// tile. Its first 128 threads each find the scale of one row, the others that of one column.
#include <algorithm>

#include "kernels/kernels.h"
#include "kernels/launch.cuh"
#include "kernels/tile.cuh"

namespace fp8overlap {
namespace {

struct Shared {
  union {
    LineMaxima maxima;
    alignas(16) uint2 transposed[kBlock][kBlock / 8];  // Swizzled against bank conflicts.
  };
  alignas(16) float inverses[2][kBlock];
  float warps[2][kTileWarps];
};

// The magnitudes from which a tile's scales follow; which of them are needed depends on the
// scaling.
struct Magnitudes {
  float of_tensor = 0;
  float of_tile = 0;
};

// Reads or writes the scale of one row of a target, and returns its reciprocal.
template <Type kTarget>
__device__ __forceinline__ float settle_scale(const CastParams& params, const Shared& shared,
                                              Magnitudes magnitudes, int64_t top, int64_t left) {
  const int side = threadIdx.x / kBlock, line = threadIdx.x % kBlock;
  const CastParams::Target& target = params.targets[side];
  const Matrix& matrix = target.operand.data;
  const Scales& scales = target.operand.scales;
  const int64_t row = (side ? left : top) + line, block = (side ? top : left) / kBlock;
  const bool whole = scales.scaling == Scaling::kTensor;
  const bool inside = row < matrix.rows && (!scales.blockwise() || block * kBlock < matrix.cols);
  if (!target.wanted || !(whole || inside)) return 0;
  float* at = scales.at(row, block);
  if (target.given) return __frcp_rn(*at);

  float amax = magnitudes.of_tensor;
  bool writes = block == 0 && row == 0;
  if (scales.scaling == Scaling::kRow) {
    amax = __ldcg(target.bounds.at<float>(row)), writes = block == 0;
  } else if (scales.scaling == Scaling::k1x128) {
    amax = side ? shared.maxima.of_col(line) : shared.maxima.rows[line], writes = true;
  } else if (scales.scaling == Scaling::k128x128) {
    amax = magnitudes.of_tile, writes = line == 0;
  }
  const float scale = scale_for<kTarget>(amax * params.headroom, params.power_of_two);
  if (writes) *at = scale;
  return __frcp_rn(scale);
}

__device__ __noinline__ void scatter_bytes(char* at, uint2 bytes, int64_t count) {
  const uint64_t bits = uint64_t{bytes.y} << 32 | bytes.x;
  for (int i = 0; i < 8 && i < count; ++i) at[i] = static_cast<char>(bits >> 8 * i);
}

template <Type kSource, Type kTarget>
__device__ __forceinline__ void store_straight(const Patch<kSource>& patch, const Shared& shared,
                                               const Matrix& out, int64_t top, int64_t left) {
  const int64_t first_row = top + patch_row(), col = left + patch_col();
  const bool in_vectors =
      (reinterpret_cast<uintptr_t>(out.data) | out.row_stride) % 8 == 0 && col + 8 <= out.cols;
  char* at = out.data + first_row * out.row_stride + col;
#pragma unroll
  for (int row = 0; row < 8; ++row, at += out.row_stride) {
    if (first_row + row >= out.rows) break;
    const float inverse = shared.inverses[0][patch_row() + row];
    const auto octet = Octet<kTarget>::from([&](int i) { return scaled(patch(row, i), inverse); });
    if (in_vectors) {
      octet.store(at);
    } else {
      scatter_bytes(at, {octet.words[0], octet.words[1]}, out.cols - col);
    }
  }
}

// The rows of a transposed target are whole 16-byte vectors.
template <Type kSource, Type kTarget>
__device__ __forceinline__ void store_transposed(const Patch<kSource>& patch, Shared& shared,
                                                 const Matrix& out, int64_t top, int64_t left) {
#pragma unroll
  for (int col = 0; col < 8; ++col) {
    const float inverse = shared.inverses[1][patch_col() + col];
    const auto octet = Octet<kTarget>::from([&](int i) { return scaled(patch(i, col), inverse); });
    shared.transposed[patch_col() + col][(patch_row() ^ patch_col()) / 8] = {octet.words[0],
                                                                             octet.words[1]};
  }
  __syncthreads();
  const int vector = threadIdx.x % 8;
#pragma unroll
  for (int line = threadIdx.x / 8; line < kBlock; line += kTileThreads / 8) {
    const int swizzle = line / 8;
    uint4 bytes = reinterpret_cast<const uint4*>(shared.transposed[line])[vector ^ swizzle / 2];
    if (swizzle % 2) bytes = {bytes.z, bytes.w, bytes.x, bytes.y};
    const int64_t row = left + line, col = top + 16 * vector;
    if (row < out.rows && col < out.cols) {
      *reinterpret_cast<uint4*>(out.data + row * out.row_stride + col) = bytes;
    }
  }
}

template <Type kSource, Type kTarget>
__global__ void __launch_bounds__(kTileThreads, kBlocksPerSm<kSource>)
    cast(const __grid_constant__ CastParams params) {
  __shared__ Shared shared;
  wait_for_prerequisites();
  launch_dependents();
  // Backwards: the measuring pass has left the last tiles in L2.
  const uint32_t tile = gridDim.x - 1 - blockIdx.x, tile_cols = params.tile_cols;
  const int64_t top = int64_t{tile / tile_cols} * kBlock, left = int64_t{tile % tile_cols} * kBlock;
  Patch<kSource> patch(params.source, top, left);

  const CastParams::Target& any = params.targets[!params.targets[0].wanted];
  const Scaling measured = any.given ? Scaling::kNone : any.operand.scales.scaling;
  Magnitudes magnitudes;
  if (measured == Scaling::kTensor) {
    magnitudes.of_tensor = largest_of_block(largest_entry(any.bounds), shared.warps[0]);
  } else if (measured == Scaling::k1x128) {
    patch.measure(shared.maxima);
    __syncthreads();
  }
  if (measured == Scaling::k128x128 || params.observed) {
    patch.forget_values();
    magnitudes.of_tile = largest_of_block(patch.largest(), shared.warps[1]);
    if (params.observed && threadIdx.x == 0) raise_to(params.observed, magnitudes.of_tile);
  }
  shared.inverses[threadIdx.x / kBlock][threadIdx.x % kBlock] =
      settle_scale<kTarget>(params, shared, magnitudes, top, left);
  __syncthreads();
  if (params.targets[0].wanted) {
    patch.forget_values();
    store_straight<kSource, kTarget>(patch, shared, params.targets[0].operand.data, top, left);
  }
  if (params.targets[1].wanted) {
    patch.forget_values();
    store_transposed<kSource, kTarget>(patch, shared, params.targets[1].operand.data, top, left);
  }
}

}  // namespace

void launch_cast(CastParams params, cudaStream_t stream) {
  const Matrix &straight = params.targets[0].operand.data,
               &transposed = params.targets[1].operand.data;
  // Even an empty matrix has scales to write.
  const int64_t rows = std::max({straight.rows, transposed.cols, int64_t{1}});
  const int64_t cols = std::max({straight.cols, transposed.rows, int64_t{1}});
  params.tile_cols = ceil_div(cols, kBlock);
  const Grid grid{dim3(ceil_div(rows, kBlock) * params.tile_cols), kTileThreads};
  const bool e4m3 = (params.targets[0].wanted ? straight : transposed).type == Type::kE4M3;
  with_type(params.source.data.type, [&](auto source) {
    launch(e4m3 ? cast<source(), Type::kE4M3> : cast<source(), Type::kE5M2>, "casting to FP8", grid,
           stream, params);
  });
}

}  // namespace fp8overlap
