// Casts a matrix to FP8, rowwise and columnwise in one pass, in any scaling. A block takes one
// tile. Its first 128 threads each find the scale of one row, the others that of one column.
#include <algorithm>

#include "cuda/context.h"
#include "kernels/launch.cuh"
#include "kernels/sources.cuh"

namespace fp8overlap {
namespace {

using steps::CastJob;

struct Tiles {
  uint32_t cols, count;
};

struct CastParams {
  Batch<CastJob> batch;
  Tiles tiles[Batch<CastJob>::kMaxJobs];  // By source.
  bool power_of_two;
};

// The reciprocals of the scales of a tile's rows, and of its columns.
struct alignas(16) Inverses {
  float of[2][kBlock];
};

template <int kResults>
struct Shared {
  union {
    LineMaxima maxima;
    alignas(16) uint2 transposed[kBlock][kBlock / 8];  // Swizzled against bank conflicts.
  };
  WarpRows sums;
  Inverses inverses[kResults];
  float warps[kTileWarps];
};

FO_ANYWHERE const steps::Target& either_target(const CastJob& job) {
  return job.rowwise.operand.data ? job.rowwise : job.columnwise;
}

// The scaling of the scales that a job has to find.
__device__ __forceinline__ Scaling scaling_to_find(const CastJob& job) {
  const steps::Target& target = either_target(job);
  return target.given ? Scaling::kNone : target.operand.scales.scaling;
}

// The largest entry of a short column. Each warp reads all of it, which needs no barrier.
__device__ __forceinline__ float largest_bound(const Matrix& bounds) {
  const float* entries = reinterpret_cast<const float*>(bounds.data);
  const int count = bounds.rows, stride = bounds.row_stride;
  float largest = 0;
#pragma unroll 4
  for (int i = threadIdx.x % 32; i < count; i += 32) {
    largest = larger(largest, __ldcg(entries + i * stride));
  }
  return largest_of_lanes<32>(largest);
}

// Whether the cast that these jobs repeat had large enough scales.
template <int kResults>
__device__ __forceinline__ bool guessed_right(const CastJob* jobs) {
  bool any = false;
#pragma unroll 1
  for (int i = 0; i < kResults; ++i) {
    if (!either_target(jobs[i]).operand.data) continue;
    const steps::Guess& guess = jobs[i].corrects;
    if (!guess.bounds) return false;
    const float covered = largest_bound(guess.bounds) * guess.headroom;
    any = largest_bound(either_target(jobs[i]).bounds) <= covered && isfinite(covered);
    if (!any) return false;
  }
  return any;
}

// Reads or writes the scale of this thread's row of a target, and notes its reciprocal. `amax` is
// that of the values which share the scale; row scales find theirs in the bounds.
__device__ __forceinline__ void settle_scale(const CastJob& job, bool power_of_two, float amax,
                                             Corner corner, Inverses& inverses) {
  const int side = threadIdx.x / kBlock, line = threadIdx.x % kBlock;
  const steps::Target& target = side ? job.columnwise : job.rowwise;
  const Matrix& matrix = target.operand.data;
  const Scales& scales = target.operand.scales;
  const int64_t row = (side ? corner.left : corner.top) + line;
  const int64_t block = (side ? corner.top : corner.left) / kBlock;
  const bool inside = row < matrix.rows && (!scales.blockwise() || block * kBlock < matrix.cols);
  float& inverse = inverses.of[side][line] = 0;
  if (scales.scaling == Scaling::kNone || !(inside || scales.scaling == Scaling::kTensor)) return;
  float* at = scales.at(row, block);
  float scale;
  if (target.given) {
    scale = *at;
  } else {
    bool writes = true;
    if (scales.scaling == Scaling::kTensor) {
      writes = block == 0 && row == 0;
    } else if (scales.scaling == Scaling::kRow) {
      amax = __ldcg(target.bounds.at<float>(row)), writes = block == 0;
    } else if (scales.scaling == Scaling::k128x128) {
      writes = line == 0;
    }
    with_fp8_type(matrix.type,
                  [&](auto type) { scale = scale_for<type()>(amax * job.headroom, power_of_two); });
    if (writes) *at = scale;
  }
  inverse = __frcp_rn(scale);
}

template <Type kTarget, Type kSource>
__device__ __forceinline__ void store_rowwise(Patch<kSource>& patch, const Inverses& inverses,
                                              const Matrix& out, Corner corner) {
  patch.forget_values();
  const int64_t col = corner.col();
  const int count = corner.rows_in(out);
  const bool whole = in_vectors<kTarget>(out, col);
  char* at = vector_at<kTarget>(out, corner.row(), col);
#pragma unroll
  for (int row = 0; row < 8; ++row, at += out.row_stride * size_of(kTarget)) {
    if (row >= count) break;
    const float inverse = inverses.of[0][patch_row() + row];
    const auto octet = Octet<kTarget>::from(
        [&](int i) { return is_fp8(kTarget) ? scaled(patch(row, i), inverse) : patch(row, i); });
    if (whole) {
      octet.store(at);
    } else {
      scatter_octet(octet, out, corner.row() + row, col);
    }
  }
}

template <Type kTarget, Type kSource>
__device__ __forceinline__ void transpose(Patch<kSource>& patch, const Inverses& inverses,
                                          uint2 (&transposed)[kBlock][kBlock / 8]) {
  patch.forget_values();
#pragma unroll
  for (int col = 0; col < 8; ++col) {
    const float inverse = inverses.of[1][patch_col() + col];
    const auto octet = Octet<kTarget>::from([&](int i) { return scaled(patch(i, col), inverse); });
    transposed[patch_col() + col][(patch_row() ^ patch_col()) / 8] = {octet.words[0],
                                                                      octet.words[1]};
  }
}

// The rows of a columnwise target are whole 16-byte vectors.
__device__ __forceinline__ void store_columnwise(const uint2 (&transposed)[kBlock][kBlock / 8],
                                                 const Matrix& out, Corner corner) {
  const int vector = threadIdx.x % 8;
#pragma unroll
  for (int i = 0; i < kBlock; i += kTileThreads / 8) {
    const int line = i + threadIdx.x / 8, swizzle = line / 8;
    uint4 bytes = reinterpret_cast<const uint4*>(transposed[line])[vector ^ swizzle / 2];
    if (swizzle % 2) bytes = {bytes.z, bytes.w, bytes.x, bytes.y};
    const int64_t row = corner.left + line, col = corner.top + 16 * vector;
    if (row < out.rows && col < out.cols) {
      *reinterpret_cast<uint4*>(out.data + row * out.row_stride + col) = bytes;
    }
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
  const int64_t row = corner.top / kBlock, col = corner.left + threadIdx.x;
  if (threadIdx.x < kBlock && row < out.rows && col < out.cols) {
    *out.at<float>(row, col) = shared.get(threadIdx.x, plus);
  }
}

// Does a job on one result of a tile. Only block scales are still to be settled.
template <Type kSource, int kResults>
__device__ __forceinline__ void cast_result(Patch<kSource>& patch, const CastJob& job,
                                            bool power_of_two, Corner corner,
                                            Shared<kResults>& shared, Inverses& inverses) {
  if (job.sums) store_sums(patch, shared.sums, job.sums, corner);
  const Scaling scaling = scaling_to_find(job);
  float amax = 0;
  if (scaling == Scaling::k128x128 || job.observed) {
    patch.forget_values();
    amax = largest_of_block(patch.largest(), shared.warps);
    if (job.observed && threadIdx.x == 0) raise_to(job.observed.at<float>(0), amax);
  }
  if (scaling == Scaling::k1x128) {
    patch.forget_values();
    patch.measure(shared.maxima);
    __syncthreads();
    const int line = threadIdx.x % kBlock;
    amax = threadIdx.x < kBlock ? shared.maxima.rows[line] : shared.maxima.of_col(line);
  }
  if (scaling >= Scaling::k1x128) {
    settle_scale(job, power_of_two, amax, corner, inverses);
    __syncthreads();
  }
  if (const Matrix& out = job.rowwise.operand.data) {
    const auto store = [&](auto type) { store_rowwise<type()>(patch, inverses, out, corner); };
    if (is_fp8(out.type)) {
      with_fp8_type(out.type, store);
    } else {
      with_wide_type(out.type, store);
    }
  }
  if (const Matrix& out = job.columnwise.operand.data) {
    with_fp8_type(out.type,
                  [&](auto type) { transpose<type()>(patch, inverses, shared.transposed); });
    __syncthreads();
    store_columnwise(shared.transposed, out, corner);
  }
}

template <typename Tile>
__device__ __forceinline__ void cast_tile(const CastJob* jobs, bool power_of_two, Corner corner,
                                          Shared<Tile::kResults>& shared) {
  Tile tile(jobs->source, corner);
  // While the loads are under way: the scales that do not depend on them.
#pragma unroll 1
  for (int i = 0; i < Tile::kResults; ++i) {
    const Scaling scaling = scaling_to_find(jobs[i]);
    if (scaling >= Scaling::k1x128) continue;
    float amax = 0;
    if (scaling == Scaling::kTensor) {
      amax = largest_of_block(largest_entry(either_target(jobs[i]).bounds), shared.warps);
    }
    settle_scale(jobs[i], power_of_two, amax, corner, shared.inverses[i]);
    __syncthreads();
  }
  tile.compute(jobs->source, corner);
  // The results take turns in the first patch, so that the code is there only once.
#pragma unroll 1
  for (int i = 0; i < Tile::kResults; ++i) {
    cast_result(tile.patches[0], jobs[i], power_of_two, corner, shared, shared.inverses[i]);
#pragma unroll
    for (int later = 1; later < Tile::kResults; ++later) {
      tile.patches[later - 1] = tile.patches[later];
    }
    __syncthreads();
  }
}

template <typename Tile>
__global__ void __launch_bounds__(kTileThreads, Tile::kBlocksPerSm)
    cast(const __grid_constant__ CastParams params) {
  __shared__ Shared<Tile::kResults> shared;
  wait_for_prerequisites();
  launch_dependents();
  const auto jobs = [&] {
    return &params.batch.jobs[Tile::kResults == 1 ? opaque(blockIdx.y) : 0];
  };
  if (guessed_right<Tile::kResults>(jobs())) return;
  const Tiles& tiles = params.tiles[blockIdx.y];
  for (uint32_t index = blockIdx.x; index < tiles.count; index += gridDim.x) {
    // Backwards: the pass before this one has left the last tiles in L2.
    const Corner corner(tiles.count - 1 - index, tiles.cols);
    cast_tile<Tile>(jobs(), params.power_of_two, corner, shared);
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
    CastParams params{batch, {}, power_of_two};
    dim3 blocks(0, batch.num_sources);
    for (unsigned i = 0; i < batch.num_sources; ++i) {
      params.tiles[i] = tiles_of(&batch.jobs[i], Tile::kResults);
      blocks.x = std::max(blocks.x, params.tiles[i].count);
    }
    // A correction usually ends at once, and does so soonest as a single wave of blocks.
    if (jobs[0].corrects.bounds) {
      blocks.x = std::min<unsigned>(blocks.x, current_device_info().num_sms * Tile::kBlocksPerSm);
    }
    launch(cast<Tile>, "casting to FP8", {blocks, kTileThreads}, context.stream, params);
  });
}

}  // namespace fp8overlap
