// Casts a matrix to FP8, rowwise and columnwise in one pass, in any scaling. A block takes one
// tile. Its first 128 threads each find the scale of one row, the others that of one column.
#include <algorithm>

#include "cuda/context.h"
#include "kernels/launch.cuh"
#include "kernels/tile.cuh"

namespace fp8overlap {
namespace {

constexpr int kMaxJobs = 4;

struct Job {
  Operand source;
  steps::Target targets[2];  // Rowwise, then columnwise.
  uint32_t tile_cols, num_tiles;
};

struct CastParams {
  Job jobs[kMaxJobs];  // By blockIdx.y.
  float* observed;
  float headroom;
  bool power_of_two;
};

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
  const steps::Target& target = params.jobs[blockIdx.y].targets[side];
  const Matrix& matrix = target.operand.data;
  const Scales& scales = target.operand.scales;
  const int64_t row = (side ? left : top) + line, block = (side ? top : left) / kBlock;
  const bool whole = scales.scaling == Scaling::kTensor;
  const bool inside = row < matrix.rows && (!scales.blockwise() || block * kBlock < matrix.cols);
  if (!matrix || !(whole || inside)) return 0;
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
__device__ __forceinline__ void store_rowwise(const Patch<kSource>& patch, const Shared& shared,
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

// The rows of a columnwise target are whole 16-byte vectors.
template <Type kSource, Type kTarget>
__device__ __forceinline__ void store_columnwise(const Patch<kSource>& patch, Shared& shared,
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
  const Job& job = params.jobs[blockIdx.y];
  if (blockIdx.x >= job.num_tiles) return;
  // Backwards: the measuring pass has left the last tiles in L2.
  const uint32_t tile = job.num_tiles - 1 - blockIdx.x, tile_cols = job.tile_cols;
  const int64_t top = int64_t{tile / tile_cols} * kBlock, left = int64_t{tile % tile_cols} * kBlock;
  Patch<kSource> patch(job.source, top, left);

  const steps::Target& any = job.targets[!job.targets[0].operand.data];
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
  if (job.targets[0].operand.data) {
    patch.forget_values();
    store_rowwise<kSource, kTarget>(patch, shared, job.targets[0].operand.data, top, left);
  }
  if (job.targets[1].operand.data) {
    patch.forget_values();
    store_columnwise<kSource, kTarget>(patch, shared, job.targets[1].operand.data, top, left);
  }
}

Type target_type(const steps::CastJob& job) {
  return (job.rowwise.operand.data ? job.rowwise : job.columnwise).operand.data.type;
}

Job tiled(const steps::CastJob& job) {
  const Matrix &rowwise = job.rowwise.operand.data, &columnwise = job.columnwise.operand.data;
  // Even an empty matrix has scales to write.
  const uint32_t tile_rows =
      ceil_div(std::max({rowwise.rows, columnwise.cols, int64_t{1}}), kBlock);
  const uint32_t tile_cols =
      ceil_div(std::max({rowwise.cols, columnwise.rows, int64_t{1}}), kBlock);
  return {job.source, {job.rowwise, job.columnwise}, tile_cols, tile_rows * tile_cols};
}

}  // namespace

void steps::Cast::queue(const Context& context) const {
  const auto alike = [](const CastJob& a, const CastJob& b) {
    return a.source.data.type == b.source.data.type && target_type(a) == target_type(b);
  };
  in_batches<kMaxJobs>(jobs, alike, [&](const CastJob* batch, unsigned count) {
    CastParams params{{}, reinterpret_cast<float*>(observed.data), headroom, power_of_two};
    dim3 blocks(0, count);
    for (unsigned i = 0; i < count; ++i) {
      params.jobs[i] = tiled(batch[i]);
      blocks.x = std::max(blocks.x, params.jobs[i].num_tiles);
    }
    const bool e4m3 = target_type(*batch) == Type::kE4M3;
    with_type(batch->source.data.type, [&](auto source) {
      launch(e4m3 ? cast<source(), Type::kE4M3> : cast<source(), Type::kE5M2>, "casting to FP8",
             {blocks, kTileThreads}, context.stream, params);
    });
  });
}

}  // namespace fp8overlap
