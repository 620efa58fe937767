// Adds up each token's rows of the experts' output. A thread takes eight columns of one token.
#include "cuda/context.h"
#include "kernels/groups.cuh"
#include "kernels/launch.cuh"
#include "kernels/octets.cuh"

namespace fp8overlap {
namespace {

constexpr int kThreads = 128;
constexpr int kRowsAtOnce = 8;

template <Type kType>
__global__ void __launch_bounds__(kThreads) combine(const __grid_constant__ steps::Combine step) {
  wait_for_prerequisites();
  launch_dependents();
  const int token = blockIdx.x, top_k = step.rows.cols, lane = threadIdx.x % 32;
  const int col = octet_col(blockIdx.y);
  const bool inside = col < step.out.cols;
  float sums[8] = {};
  for (int first = 0; first < top_k; first += kRowsAtOnce) {
    // Each of the first lanes fetches what one choice needs.
    const bool fetches = lane < kRowsAtOnce && first + lane < top_k;
    const int own_row = fetches ? *step.rows.at<int>(token, first + lane) : kNoRow;
    const Element own_weight(step.weights, token, first + lane);
    Octet<kType> octets[kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      const int row = __shfl_sync(~0u, own_row, i);
      octets[i] = row >= 0 && inside ? Octet<kType>::load(vector_at<kType>(step.source, row, col))
                                     : Octet<kType>{};
    }
    const float given = step.weights ? own_weight.value(step.weights.type) : 1.f;
    const float own_factor = own_row >= 0 ? given : own_row == kBadId ? NAN : 0.f;
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      if (first + i >= top_k) break;
      const float factor = __shfl_sync(~0u, own_factor, i);
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] = fmaf(octets[i][j], factor, sums[j]);
    }
  }
  store_floats(Floats::from([&](int j) { return sums[j]; }), step.out, token, col);
}

}  // namespace

void steps::Combine::queue(const Context& context) const {
  launch(source.type == Type::kBF16 ? combine<Type::kBF16> : combine<Type::kFP16>,
         "combining the experts' rows",
         {dim3(out.rows, ceil_div(out.cols, 8 * kThreads)), kThreads}, context.stream, *this);
}

}  // namespace fp8overlap
