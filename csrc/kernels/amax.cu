// The measuring pass of tensor and row scaling, and the history of delayed scaling.
#include <algorithm>

#include "cuda/context.h"
#include "kernels/launch.cuh"
#include "kernels/tile.cuh"

namespace fp8overlap {
namespace {

constexpr int kMaxJobs = 4;

struct AmaxParams {
  steps::AmaxJob jobs[kMaxJobs];  // By blockIdx.y.
  Matrix history, reset;
};

FO_ANYWHERE uint32_t num_tiles_of(const Matrix& matrix) {
  return ceil_div(matrix.rows, kBlock) * ceil_div(matrix.cols, kBlock);
}

// Each block leaves its own maximum, so nothing has to be zeroed first.
template <Type kType>
__global__ void __launch_bounds__(kTileThreads, kBlocksPerSm<kType>)
    measure_tensor(const __grid_constant__ AmaxParams params) {
  __shared__ float warps[2][kTileWarps];
  wait_for_prerequisites();
  launch_dependents();
  const steps::AmaxJob& job = params.jobs[blockIdx.y];
  const uint32_t num_blocks = job.partials.rows;
  if (blockIdx.x >= num_blocks) return;
  if (blockIdx.x == 0 && threadIdx.x < params.reset.cols)
    *params.reset.at<float>(0, threadIdx.x) = 0;
  float largest =
      params.history.rows ? largest_of_block(largest_entry(params.history), warps[0]) : 0;
  if (largest == 0) {
    const Matrix& matrix = job.source.data;
    const uint32_t tile_cols = ceil_div(matrix.cols, kBlock);
    const uint32_t num_tiles = num_tiles_of(matrix);
    for (uint32_t tile = blockIdx.x; tile < num_tiles; tile += num_blocks) {
      const Patch<kType> patch(job.source, int64_t{tile / tile_cols} * kBlock,
                               int64_t{tile % tile_cols} * kBlock);
      largest = larger(largest, patch.largest());
    }
    largest = largest_of_block(largest, warps[1]);
  }
  if (threadIdx.x == 0) *job.partials.at<float>(blockIdx.x) = largest;
}

template <Type kType>
__global__ void __launch_bounds__(kTileThreads, kBlocksPerSm<kType>)
    measure_lines(const __grid_constant__ AmaxParams params) {
  __shared__ LineMaxima maxima;
  wait_for_prerequisites();
  launch_dependents();
  const steps::AmaxJob& job = params.jobs[blockIdx.y];
  const Matrix& matrix = job.source.data;
  if (blockIdx.x >= num_tiles_of(matrix)) return;
  const uint32_t tile_cols = ceil_div(matrix.cols, kBlock);
  const int64_t top = int64_t{blockIdx.x / tile_cols} * kBlock;
  const int64_t left = int64_t{blockIdx.x % tile_cols} * kBlock;
  Patch<kType>(job.source, top, left).measure(maxima);
  __syncthreads();
  const int line = threadIdx.x % kBlock;
  if (threadIdx.x < kBlock) {
    if (top + line < job.by_row.rows) raise_to(job.by_row.at<float>(top + line), maxima.rows[line]);
  } else if (left + line < job.by_col.rows) {
    raise_to(job.by_col.at<float>(left + line), maxima.of_col(line));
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
  const auto alike = [](const AmaxJob& a, const AmaxJob& b) {
    return a.source.data.type == b.source.data.type && !a.partials == !b.partials;
  };
  in_batches<kMaxJobs>(jobs, alike, [&](const AmaxJob* batch, unsigned count) {
    AmaxParams params{{}, history, reset};
    dim3 blocks(0, count);
    for (unsigned i = 0; i < count; ++i) {
      const AmaxJob& job = params.jobs[i] = batch[i];
      const uint32_t needed = job.partials ? job.partials.rows : num_tiles_of(job.source.data);
      blocks.x = std::max(blocks.x, needed);
    }
    if (!blocks.x) return;
    with_type(batch->source.data.type, [&](auto type) {
      launch(batch->partials ? measure_tensor<type()> : measure_lines<type()>, "measuring a matrix",
             {blocks, kTileThreads}, context.stream, params);
    });
  });
}

void steps::UpdateAmaxHistory::queue(const Context& context) const {
  HistoryParams params{history};
  const dim3 rows(copy_list(observed, params.observed));
  launch(update_history, "updating an amax history", {rows, 32}, context.stream, params);
}

}  // namespace fp8overlap
