// Adds the partial sums that other kernels' blocks have left, in a fixed order.
#include <algorithm>

#include "cuda/context.h"
#include "kernels/launch.cuh"
#include "kernels/octets.cuh"

namespace fp8overlap {
namespace {

constexpr int kMaxSums = 4;
constexpr int kWarps = 16;

struct SumParams {
  steps::Store sums[kMaxSums];  // By blockIdx.y.
  bool accumulate;
};

// A block takes 32 columns, and each of its warps every 16th row.
__global__ void __launch_bounds__(32 * kWarps) sum_rows(const __grid_constant__ SumParams params) {
  __shared__ float partials[kWarps][32];
  wait_for_prerequisites();
  launch_dependents();
  const Matrix &source = params.sums[blockIdx.y].source, &target = params.sums[blockIdx.y].target;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int64_t left = int64_t{blockIdx.x} * 32;
  float sum = 0;
  if (left + lane < source.cols) {
#pragma unroll 8
    for (int64_t row = warp; row < source.rows; row += kWarps) {
      sum += __ldcg(source.at<float>(row, left + lane));
    }
  }
  partials[warp][lane] = sum;
  __syncthreads();
  if (threadIdx.x >= 32 / 8) return;
  const int first = 8 * threadIdx.x;
  const Floats before = params.accumulate ? load_floats(target, 0, left + first) : Floats{};
  const auto total = [&](int i) {
    float sum = 0;
#pragma unroll
    for (int each = 0; each < kWarps; ++each) sum += partials[each][first + i];
    return sum + before[i];
  };
  store_floats(Floats::from(total), target, 0, left + first);
}

}  // namespace

void steps::SumRows::queue(const Context& context) const {
  const auto alike = [](const Store&, const Store&) { return true; };
  in_batches<kMaxSums>(sums, alike, [&](const Store* batch, unsigned count) {
    SumParams params{{}, accumulate};
    dim3 blocks(1, count);
    for (unsigned i = 0; i < count; ++i) {
      params.sums[i] = batch[i];
      blocks.x = std::max<int64_t>(blocks.x, ceil_div(batch[i].target.cols, 32));
    }
    launch(sum_rows, "adding partial sums", {blocks, 32 * kWarps}, context.stream, params);
  });
}

}  // namespace fp8overlap
