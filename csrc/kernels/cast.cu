// Casts matrices to FP8, rowwise and columnwise in one pass, in any scaling. A block takes one
// tile.
//
// While memory is busy every load takes microseconds, even from L2. So a block starts all its loads
// before it waits for any.
#include <algorithm>

#include "cuda/context.h"
#include "kernels/launch.cuh"
#include "kernels/sources.cuh"
#include "kernels/tile_stores.cuh"

namespace fp8overlap {
namespace {

using steps::CastJob;

// After a GEMM the kernel's code has left the caches, and the first tiles would wait for it piece
// by piece. So the first few blocks, about two for each group of SMs that shares a cache, only
// warm it up. They run through a tile outside all matrices, without waiting for the kernel before.
constexpr uint32_t kWarmUpBlocks = 16;
constexpr uint32_t kOutside = INT32_MAX;

struct CastParams {
  Batch<CastJob> batch;
  Tiles tiles[Batch<CastJob>::kMaxJobs];  // By source.
  uint32_t num_warm_up_blocks;
  bool power_of_two;
};

// The reciprocals of the scales of a tile's rows, and of its columns.
struct alignas(16) Inverses {
  float of_rows[kBlock], of_cols[kBlock];
};

// What each warp has found of the largest magnitudes of a result.
struct WarpMaxima {
  float of_bounds[kTileWarps], of_tile[kTileWarps];
};

struct Shared {
  union {
    LineMaxima maxima;
    Transposed transposed;
  };
  WarpRows sums;
  Inverses inverses;
};

// A job's two results have one FP8 type and one scaling, and share a tensor scale.
FO_ANYWHERE const steps::Target& either_target(const CastJob& job) {
  return job.rowwise.operand.data ? job.rowwise : job.columnwise;
}

__device__ __forceinline__ float scale_of(float amax, const CastJob& job, bool power_of_two) {
  amax *= job.headroom;
  return either_target(job).operand.data.type == Type::kE4M3
             ? scale_for<Type::kE4M3>(amax, power_of_two)
             : scale_for<Type::kE5M2>(amax, power_of_two);
}

// Whether the cast that this job repeats had a large enough scale.
__device__ __forceinline__ bool guessed_right(const CastJob& job, WarpMaxima& warps) {
  const Matrix &bounds = either_target(job).bounds, &sample = job.corrects.bounds;
  const Entries of_bounds(bounds), of_sample(sample);
  const float amax = largest_of_block(of_bounds.largest(bounds), warps.of_bounds);
  const float guess = largest_of_block(of_sample.largest(sample), warps.of_tile);
  const float covered = guess * job.corrects.headroom;
  __syncthreads();
  return amax <= covered && isfinite(covered);
}

// The values are converted once, and their bytes transposed.
template <Type kSource>
__device__ __forceinline__ void cast_with_tensor_scale(Patch<kSource>& patch, const CastJob& job,
                                                       bool power_of_two, Corner corner,
                                                       const WarpMaxima& warps, Shared& shared) {
  const Operand &rowwise = job.rowwise.operand, &columnwise = job.columnwise.operand;
  const steps::Target& target = either_target(job);
  float scale;
  if (target.given) {
    scale = corner.tile_row == kOutside ? 1.f : *target.operand.scales.data;
  } else {
    __syncthreads();
    scale = scale_of(largest_of_warp(warps.of_bounds[threadIdx.x % kTileWarps]), job, power_of_two);
    if ((corner.tile_row | corner.tile_col | threadIdx.x) == 0) {
      if (rowwise.data) *rowwise.scales.data = scale;
      if (columnwise.data) *columnwise.scales.data = scale;
    }
  }
  const float inverse = __frcp_rn(scale);
  Bytes bytes[8];
  with_fp8_type(target.operand.data.type, [&](auto type) {
    patch.forget_values();
#pragma unroll
    for (int row = 0; row < 8; ++row) {
      bytes[row] = bytes_of<type()>([&](int i) { return scaled(patch(row, i), inverse); });
    }
  });
  if (rowwise.data) store_rowwise(bytes, rowwise.data, corner);
  if (columnwise.data) {
    shared.transposed.put_rows(bytes);
    shared.transposed.store(columnwise.data, corner);
  }
}

// The first 128 threads each read or write the scale of one row, the others that of one column.
// `amax` is that of the values which share a block scale.
__device__ __forceinline__ void settle_scales(const CastJob& job, bool power_of_two, float amax,
                                              Corner corner, Inverses& inverses) {
  const int side = threadIdx.x / kBlock, line = threadIdx.x % kBlock;
  const steps::Target& target = side ? job.columnwise : job.rowwise;
  const Matrix& matrix = target.operand.data;
  const Scales& scales = target.operand.scales;
  const int64_t row = (side ? corner.left() : corner.top()) + line;
  const int64_t block = side ? corner.tile_row : corner.tile_col;
  float inverse = 0;
  if (row < matrix.rows && (!scales.blockwise() || block * kBlock < matrix.cols)) {
    float* at = scales.at(row, block);
    float scale;
    if (target.given) {
      scale = __ldcg(at);
    } else {
      bool writes = scales.scaling == Scaling::k1x128 || line == 0;
      if (scales.scaling == Scaling::kRow) {
        amax = __ldcg(target.bounds.at<float>(row)), writes = block == 0;
      }
      scale = scale_of(amax, job, power_of_two);
      if (writes) *at = scale;
    }
    inverse = __frcp_rn(scale);
  }
  (side ? inverses.of_cols : inverses.of_rows)[line] = inverse;
  __syncthreads();
}

// Row and block scales: the rows and the columns are converted apart.
template <Type kSource>
__device__ __forceinline__ void cast_with_line_scales(Patch<kSource>& patch, const CastJob& job,
                                                      bool power_of_two, Corner corner,
                                                      const WarpMaxima& warps, Shared& shared) {
  const steps::Target& target = either_target(job);
  const Scaling measured = target.given ? Scaling::kNone : target.operand.scales.scaling;
  float amax = 0;
  if (measured == Scaling::k128x128) {
    __syncthreads();
    amax = largest_of_warp(warps.of_tile[threadIdx.x % kTileWarps]);
  } else if (measured == Scaling::k1x128) {
    patch.forget_values();
    patch.measure(shared.maxima);
    __syncthreads();
    const int line = threadIdx.x % kBlock;
    amax = threadIdx.x < kBlock ? shared.maxima.rows[line] : shared.maxima.of_col(line);
  }
  settle_scales(job, power_of_two, amax, corner, shared.inverses);
  if (const Matrix& out = job.rowwise.operand.data) {
    Bytes bytes[8];
    const float* inverses = &shared.inverses.of_rows[patch_row()];
    with_fp8_type(out.type, [&](auto type) {
      patch.forget_values();
#pragma unroll
      for (int row = 0; row < 8; ++row) {
        bytes[row] = bytes_of<type()>([&](int i) { return scaled(patch(row, i), inverses[row]); });
      }
    });
    store_rowwise(bytes, out, corner);
  }
  if (const Matrix& out = job.columnwise.operand.data) {
    const float* inverses = &shared.inverses.of_cols[patch_col()];
    with_fp8_type(out.type, [&](auto type) {
      patch.forget_values();
#pragma unroll
      for (int col = 0; col < 8; ++col) {
        const float inverse = inverses[col];
        shared.transposed.put_col(
            col, bytes_of<type()>([&](int i) { return scaled(patch(i, col), inverse); }));
      }
    });
    shared.transposed.store(out, corner);
  }
}

template <Type kSource>
__device__ __forceinline__ void store_sums(Patch<kSource>& patch, WarpRows& shared,
                                           const Matrix& out, Corner corner) {
  patch.forget_values();
  float of_cols[8] = {};
#pragma unroll
  for (int i = 0; i < 64; ++i) of_cols[i % 8] += patch(i / 8, i % 8);
  shared.put(of_cols, plus);
  __syncthreads();
  const int64_t row = corner.tile_row, col = corner.left() + threadIdx.x;
  if (threadIdx.x < kBlock && row < out.rows && col < out.cols) {
    *out.at<float>(row, col) = shared.get(threadIdx.x, plus);
  }
}

// Does a job on one result of a tile.
template <Type kSource>
__device__ __forceinline__ void cast_result(Patch<kSource>& patch, const CastJob& job,
                                            bool power_of_two, Corner corner, WarpMaxima& warps,
                                            Shared& shared) {
  const Scaling scaling = either_target(job).operand.scales.scaling;
  if (job.observed || scaling == Scaling::k128x128) {
    patch.forget_values();
    put_largest_of_warp(patch.largest(), warps.of_tile);
  }
  if (job.sums) store_sums(patch, shared.sums, job.sums, corner);
  if (scaling == Scaling::kTensor) {
    cast_with_tensor_scale(patch, job, power_of_two, corner, warps, shared);
  } else if (scaling != Scaling::kNone) {
    cast_with_line_scales(patch, job, power_of_two, corner, warps, shared);
  } else if (job.rowwise.operand.data) {
    store_wide(patch, job.rowwise.operand.data, corner);
  }
  __syncthreads();
  if (job.observed && threadIdx.x < 32) {
    const float amax = largest_of_warp(warps.of_tile[threadIdx.x % kTileWarps]);
    if (threadIdx.x == 0 && amax != 0) raise_to(job.observed.at<float>(0), amax);
  }
}

// The list whose largest entry gives a job's tensor scale. Others get an empty one.
__device__ __forceinline__ Matrix tensor_bounds(const CastJob& job, Corner corner) {
  const steps::Target& target = either_target(job);
  Matrix bounds = target.bounds;
  if (target.operand.scales.scaling != Scaling::kTensor || corner.tile_row == kOutside)
    bounds.rows = 0;
  return bounds;
}

// Three results and the work on one of them exceed a thread's registers, and spills would go
// through L2. So the first 16 words of the last result wait in shared memory.
__device__ __forceinline__ uint4& parked(int vector) {
  __shared__ uint4 vectors[4][kTileThreads];
  return vectors[vector][threadIdx.x];
}

template <Type kType>
__device__ __forceinline__ void park(const Patch<kType>& patch) {
#pragma unroll
  for (int row = 0; row < 4; ++row) {
    const uint32_t* words = patch.lines[row].words;
    parked(row) = {words[0], words[1], words[2], words[3]};
  }
}

template <Type kType>
__device__ __forceinline__ void unpark(Patch<kType>& patch) {
#pragma unroll
  for (int row = 0; row < 4; ++row) {
    const uint4 vector = parked(row);
    uint32_t* words = patch.lines[row].words;
    words[0] = vector.x, words[1] = vector.y, words[2] = vector.z, words[3] = vector.w;
  }
}

template <typename Tile>
__global__ void __launch_bounds__(kTileThreads, Tile::kBlocksPerSm)
    cast(const __grid_constant__ CastParams params) {
  constexpr int kResults = Tile::kResults;
  __shared__ Shared shared;
  __shared__ WarpMaxima warps[kResults];
  const bool warms_up = blockIdx.x < params.num_warm_up_blocks;
  if (!warms_up) wait_for_prerequisites();
  launch_dependents();
  const CastJob* jobs = &params.batch.jobs[kResults == 1 ? blockIdx.y : 0];
  const Tiles& tiles = params.tiles[kResults == 1 ? blockIdx.y : 0];
  unsigned wanted = 0;  // A bit for each result.
#pragma unroll
  for (int i = 0; i < kResults; ++i) {
    const CastJob& job = jobs[i];
    if (!(either_target(job).operand.data || job.sums || job.observed)) continue;
    if (!(job.corrects.bounds && guessed_right(job, warps[i]))) wanted |= 1 << i;
  }
  const uint32_t first = warms_up ? 0 : blockIdx.x - params.num_warm_up_blocks;
  for (uint32_t index = first; wanted && index < tiles.count; index += gridDim.x) {
    // Backwards: the pass before this one has left the last tiles in L2.
    const Corner corner =
        warms_up ? Corner{kOutside, kOutside} : Corner::of(tiles.count - 1 - index, tiles);
    Tile tile(jobs->source, corner);
    Entries bounds[kResults];
#pragma unroll
    for (int i = 0; i < kResults; ++i) bounds[i] = Entries(tensor_bounds(jobs[i], corner));
#pragma unroll
    for (int i = 0; i < kResults; ++i) {
      put_largest_of_warp(bounds[i].largest(tensor_bounds(jobs[i], corner)), warps[i].of_bounds);
    }
    tile.compute(jobs->source, corner);
    if constexpr (kResults > 2) park(tile.patches[2]);
    // The results take turns in the first patch, so that the code is there only once.
#pragma unroll 1
    for (int i = 0; i < kResults; ++i) {
      if (kResults == 1 || wanted >> i & 1) {
        cast_result(tile.patches[0], jobs[i], params.power_of_two, corner, warps[i], shared);
      }
#pragma unroll
      for (int later = 1; later < kResults; ++later) tile.patches[later - 1] = tile.patches[later];
      if constexpr (kResults > 2) unpark(tile.patches[1]);
    }
    __syncthreads();
  }
}

// Those of a source and of its results, which may be larger.
Tiles tiles_of(const CastJob* jobs, int num_results) {
  const Matrix& source = matrix_of(jobs->source);
  // Even an empty matrix has scales to write.
  int64_t rows = std::max<int64_t>(source.rows, 1), cols = std::max<int64_t>(source.cols, 1);
  for (const CastJob* job = jobs; job < jobs + num_results; ++job) {
    const Matrix &rowwise = job->rowwise.operand.data, &columnwise = job->columnwise.operand.data;
    rows = std::max({rows, rowwise.rows, columnwise.cols});
    cols = std::max({cols, rowwise.cols, columnwise.rows});
  }
  const uint32_t tile_rows = ceil_div(rows, kBlock), tile_cols = ceil_div(cols, kBlock);
  return {tile_cols, tile_rows * tile_cols};
}

}  // namespace

void steps::Cast::queue(const Context& context) const {
  for_each_batch(jobs, [&](const Batch<CastJob>& batch, auto tag) {
    using Tile = typename decltype(tag)::type;
    CastParams params{batch, {}, 0, power_of_two};
    dim3 blocks(0, batch.num_sources);
    for (unsigned i = 0; i < batch.num_sources; ++i) {
      params.tiles[i] = tiles_of(&batch.jobs[i], Tile::kResults);
      blocks.x = std::max(blocks.x, params.tiles[i].count);
    }
    const auto corrects = [](const CastJob& job) { return bool(job.corrects.bounds); };
    if (std::any_of(std::begin(batch.jobs), std::end(batch.jobs), corrects)) {
      // A correction usually ends at once, and does so soonest as a single wave of blocks.
      blocks.x = std::min<unsigned>(blocks.x, current_device_info().num_sms * Tile::kBlocksPerSm);
    } else if (blocks.x > kWarmUpBlocks) {
      blocks.x += params.num_warm_up_blocks = kWarmUpBlocks;
    }
    launch(cast<Tile>, "casting to FP8", {blocks, kTileThreads}, context.stream, params);
  });
}

}  // namespace fp8overlap
