// The measuring pass of tensor and row scaling, and the history of delayed scaling.
#include <algorithm>

#include "cuda/context.h"
#include "kernels/launch.cuh"
#include "kernels/sources.cuh"

namespace fp8overlap {
namespace {

struct AmaxParams {
  Batch<steps::AmaxJob> batch;
  Matrix history, reset;
  // By source.
  Tiles tiles[Batch<steps::AmaxJob>::kMaxJobs];
  uint32_t num_blocks[Batch<steps::AmaxJob>::kMaxJobs];
};

Tiles tiles_of(const Matrix& matrix) {
  const uint32_t rows = ceil_div(matrix.rows, kBlock), cols = ceil_div(matrix.cols, kBlock);
  return {cols, rows * cols};
}

template <Type kType>
__device__ __forceinline__ void raise_lines(const Patch<kType>& patch, const steps::AmaxJob& job,
                                            Corner corner, LineMaxima& maxima) {
  patch.measure(maxima);
  __syncthreads();
  const int line = threadIdx.x % kBlock;
  const int64_t row = corner.top() + line, col = corner.left() + line;
  if (threadIdx.x < kBlock) {
    if (row < job.by_row.rows) raise_to(job.by_row.at<float>(row), maxima.rows[line]);
  } else if (col < job.by_col.rows) {
    raise_to(job.by_col.at<float>(col), maxima.of_col(line));
  }
  __syncthreads();
}

// Each block leaves a partial maximum of its own, so nothing has to be zeroed first.
template <typename Tile>
__global__ void __launch_bounds__(kTileThreads, Tile::kBlocksPerSm)
    measure(const __grid_constant__ AmaxParams params) {
  __shared__ float warps[1 + Tile::kResults][kTileWarps];
  __shared__ LineMaxima maxima;
  wait_for_prerequisites();
  launch_dependents();
  const steps::AmaxJob* jobs = &params.batch.jobs[blockIdx.y];
  const uint32_t num_blocks = params.num_blocks[blockIdx.y];
  if (blockIdx.x >= num_blocks) return;
  if (blockIdx.x == 0 && threadIdx.x < params.reset.cols)
    *params.reset.at<float>(0, threadIdx.x) = 0;
  const Matrix& history = params.history;
  const float remembered =
      history.rows ? largest_of_block(Entries(history).largest(history), warps[0]) : 0;
  const Tiles& tiles = params.tiles[blockIdx.y];
  const uint32_t num_tiles = remembered == 0 ? tiles.count : 0;
  float largest[Tile::kResults] = {};
  for (uint32_t index = blockIdx.x; index < num_tiles; index += num_blocks) {
    const Corner corner = Corner::of(index, tiles);
    Tile tile(jobs->source, corner);
    tile.compute(jobs->source, corner);
#pragma unroll
    for (int i = 0; i < Tile::kResults; ++i) {
      largest[i] = larger(largest[i], tile.patches[i].largest());
      if (jobs[i].by_row || jobs[i].by_col) {
        tile.patches[i].forget_values();
        raise_lines(tile.patches[i], jobs[i], corner, maxima);
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < Tile::kResults; ++i) {
    if (!jobs[i].partials) continue;
    const float partial = larger(remembered, largest_of_block(largest[i], warps[1 + i]));
    for (int64_t row = blockIdx.x; threadIdx.x == 0 && row < jobs[i].partials.rows;
         row += num_blocks) {
      *jobs[i].partials.at<float>(row) = partial;
    }
  }
}

struct HistoryParams {
  Matrix history;
  Matrix observed[3];
};

// One warp a row of the history.
__global__ void update_history(const __grid_constant__ HistoryParams params) {
  wait_for_prerequisites();
  launch_dependents();
  const float amax = *params.observed[blockIdx.x].at<float>(0);
  if (!isfinite(amax)) return;
  float* row = params.history.at<float>(blockIdx.x);
  for (int64_t start = (params.history.cols - 1) / 32 * 32; start >= 0; start -= 32) {
    const int64_t index = start + threadIdx.x;
    const bool inside = index < params.history.cols;
    const float value = inside && index ? row[index - 1] : amax;
    __syncwarp();
    if (inside) row[index] = value;
    __syncwarp();
  }
}

}  // namespace

void steps::Amax::queue(const Context& context) const {
  for_each_batch(jobs, [&](const Batch<AmaxJob>& batch, auto tag) {
    using Tile = typename decltype(tag)::type;
    AmaxParams params{batch, history, reset};
    dim3 blocks(0, batch.num_sources);
    for (unsigned i = 0; i < batch.num_sources; ++i) {
      params.tiles[i] = tiles_of(matrix_of(batch.jobs[i].source));
      // No more blocks than any result has room for.
      int64_t room = INT64_MAX;
      for (int result = 0; result < Tile::kResults; ++result) {
        const Matrix& partials = batch.jobs[i + result].partials;
        if (partials) room = std::min(room, partials.rows);
      }
      params.num_blocks[i] = room < INT64_MAX ? room : params.tiles[i].count;
      blocks.x = std::max(blocks.x, params.num_blocks[i]);
    }
    if (!blocks.x) return;
    launch(measure<Tile>, "measuring a matrix", {blocks, kTileThreads}, context.stream, params);
  });
}

void steps::UpdateAmaxHistory::queue(const Context& context) const {
  HistoryParams params{history};
  const dim3 rows(copy_list(observed, params.observed));
  launch(update_history, "updating an amax history", {rows, 32}, context.stream, params);
}

}  // namespace fp8overlap
