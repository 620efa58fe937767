// Adds the partial sums that other kernels' blocks have left, in a fixed order.
#include <algorithm>

#include "cuda/context.h"
#include "kernels/launch.cuh"
#include "kernels/octets.cuh"

namespace fp8overlap {
namespace {

constexpr int kMaxSums = 4;
constexpr int kWarps = 32;
// Loads that a thread starts before it waits for any.
constexpr int kInFlight = 12;

struct SumParams {
  steps::Store sums[kMaxSums];  // By blockIdx.y.
  bool accumulate;
};

// A block takes 32 columns, and each of its warps every 32nd row. With so few registers, two blocks
// fit on an SM that has the threads.
__global__ void __maxnreg__(32) sum_rows(const __grid_constant__ SumParams params) {
  __shared__ float partials[kWarps][32 + 1];  // Padded against bank conflicts.
  wait_for_prerequisites();
  launch_dependents();
  const Matrix &source = params.sums[blockIdx.y].source, &target = params.sums[blockIdx.y].target;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int64_t left = int64_t{blockIdx.x} * 32;
  // In the end each warp adds up one column.
  const Element before = params.accumulate ? Element(target, 0, left + warp) : Element();
  const int num_rows = left + lane < source.cols ? source.rows : 0;
  const float* at = source.at<float>(warp, left + lane);
  float sum = 0;
  for (int first = warp; first < num_rows; first += kInFlight * kWarps) {
    float terms[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, at += kWarps * source.row_stride) {
      terms[i] = first + i * kWarps < num_rows ? __ldcg(at) : 0.f;
    }
    for (float term : terms) sum += term;
  }
  partials[warp][lane] = sum;
  __syncthreads();
  sum = combine_lanes<32>(partials[lane][warp], plus) + before.value(target.type);
  if (lane || left + warp >= target.cols) return;
  with_wide_type(target.type, [&](auto type) {
    const auto rounded = Octet<type()>::from([&](int) { return sum; });
    *target.at<BitsOf<type()>>(0, left + warp) = rounded.words[0];
  });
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
