// The measuring pass of tensor and row scaling, and the history of delayed scaling.
#include <algorithm>

#include "kernels/kernels.h"
#include "kernels/launch.cuh"
#include "kernels/tile.cuh"

namespace fp8overlap {
namespace {

// Each block leaves its own maximum, so nothing has to be zeroed first.
template <Type kType>
__global__ void __launch_bounds__(kTileThreads, kBlocksPerSm<kType>)
    measure_tensor(const __grid_constant__ AmaxParams params) {
  __shared__ float warps[2][kTileWarps];
  wait_for_prerequisites();
  launch_dependents();
  if (params.reset.rows && blockIdx.x + threadIdx.x == 0) *params.reset.at<float>(0) = 0;
  float largest =
      params.history.rows ? largest_of_block(largest_entry(params.history), warps[0]) : 0;
  if (largest == 0) {
    const Matrix& matrix = params.source.data;
    const uint32_t tile_cols = ceil_div(matrix.cols, kBlock);
    const uint32_t num_tiles = ceil_div(matrix.rows, kBlock) * tile_cols;
    for (uint32_t tile = blockIdx.x; tile < num_tiles; tile += gridDim.x) {
      const Patch<kType> patch(params.source, int64_t{tile / tile_cols} * kBlock,
                               int64_t{tile % tile_cols} * kBlock);
      largest = larger(largest, patch.largest());
    }
    largest = largest_of_block(largest, warps[1]);
  }
  if (threadIdx.x == 0) *params.partials.at<float>(blockIdx.x) = largest;
}

template <Type kType>
__global__ void __launch_bounds__(kTileThreads, kBlocksPerSm<kType>)
    measure_lines(const __grid_constant__ AmaxParams params) {
  __shared__ LineMaxima maxima;
  wait_for_prerequisites();
  launch_dependents();
  const Matrix& matrix = params.source.data;
  const uint32_t tile_cols = ceil_div(matrix.cols, kBlock);
  const int64_t top = int64_t{blockIdx.x / tile_cols} * kBlock;
  const int64_t left = int64_t{blockIdx.x % tile_cols} * kBlock;
  Patch<kType>(params.source, top, left).measure(maxima);
  __syncthreads();
  const int line = threadIdx.x % kBlock;
  if (threadIdx.x < kBlock) {
    if (top + line < params.by_row.rows)
      raise_to(params.by_row.at<float>(top + line), maxima.rows[line]);
  } else if (left + line < params.by_col.rows) {
    raise_to(params.by_col.at<float>(left + line), maxima.of_col(line));
  }
}

// One warp a row of the history.
__global__ void remember(const __grid_constant__ HistoryParams params) {
  wait_for_prerequisites();
  launch_dependents();
  const float amax = *params.observed[blockIdx.x];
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

void launch_amax(const AmaxParams& params, cudaStream_t stream) {
  const Matrix& matrix = params.source.data;
  const int64_t num_tiles = ceil_div(matrix.rows, kBlock) * ceil_div(matrix.cols, kBlock);
  with_type(matrix.type, [&](auto type) {
    if (params.partials.rows) {
      launch(measure_tensor<type()>, "measuring a tensor",
             {dim3(params.partials.rows), kTileThreads}, stream, params);
    } else if (num_tiles) {
      launch(measure_lines<type()>, "measuring rows", {dim3(num_tiles), kTileThreads}, stream,
             params);
    }
  });
}

void launch_remember(const HistoryParams& params, cudaStream_t stream) {
  launch(remember, "updating an amax history", {dim3(params.history.rows), 32}, stream, params);
}

}  // namespace fp8overlap
