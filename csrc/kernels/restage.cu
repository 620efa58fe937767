// Copies scales into the layout that cuBLASLt reads.
#include <algorithm>

#include "kernels/gemm_helpers.h"
#include "kernels/launch.cuh"

namespace fp8overlap {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxBlocks = 1024;

__global__ void __launch_bounds__(kThreads) restage(const __grid_constant__ RestageParams params) {
  wait_for_prerequisites();
  launch_dependents();
  const auto& [source, grid, num_blocks] = params.jobs[blockIdx.y];
  const int rows_per_scale = source.scaling == Scaling::k128x128 ? kBlock : 1;
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < grid.rows * grid.cols;
       i += gridDim.x * kThreads) {
    const int64_t row = i % grid.rows, block = i / grid.rows;
    *grid.at<float>(row, block) =
        block < num_blocks ? __ldcg(source.at(row * rows_per_scale, block)) : 0;
  }
}

}  // namespace

void launch_restage(const RestageParams& params, cudaStream_t stream) {
  int64_t most = 0;
  for (int i = 0; i < params.num_jobs; ++i) {
    most = std::max(most, params.jobs[i].grid.rows * params.jobs[i].grid.cols);
  }
  if (!most) return;
  const dim3 blocks(std::min<int64_t>(ceil_div(most, kThreads), kMaxBlocks), params.num_jobs);
  launch(restage, "restaging scales", {blocks, kThreads}, stream, params);
}

}  // namespace fp8overlap
