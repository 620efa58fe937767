// Adds up each token's rows of the experts' output. A warp takes a run of one token's columns.
#include "cuda/context.h"
#include "kernels/groups.cuh"
#include "kernels/launch.cuh"
#include "kernels/octets.cuh"

namespace fp8overlap {
namespace {

constexpr int kWarps = 4;

// A thread has eight loads in flight: `kOctets` of each of `kRows` rows.
template <Type kType, int kRows, int kOctets = 8 / kRows>
__global__ void __launch_bounds__(32 * kWarps)
    combine(const __grid_constant__ steps::Combine step) {
  wait_for_prerequisites();
  launch_dependents();
  const int top_k = step.rows.cols, cols = step.out.cols, lane = threadIdx.x % 32;
  const uint32_t runs = ceil_div(cols, 256 * kOctets);
  const uint32_t index = blockIdx.x * kWarps + threadIdx.x / 32, token = index / runs;
  if (token >= step.out.rows) return;
  const auto col = [&](int n) { return 8 * (32 * (int(index % runs) * kOctets + n) + lane); };
  float sums[kOctets][8] = {};
  bool has_bad_id = false;
  for (int first = 0; first < top_k; first += 32) {
    // Each lane fetches what one choice needs.
    const int own_row = first + lane < top_k ? *step.rows.at<int>(token, first + lane) : kNoRow;
    const Element own_weight(step.weights, token, first + lane);
    const float own_factor = step.weights ? own_weight.value(step.weights.type) : 1.f;
    has_bad_id |= __any_sync(~0u, own_row == kBadId);
    for (unsigned left = __ballot_sync(~0u, own_row >= 0); left;) {
      Octet<kType> octets[kRows][kOctets];
      float factors[kRows];
      const int count = __popc(left);
#pragma unroll
      for (int i = 0; i < kRows; ++i, left &= left - 1) {
        if (i >= count) break;
        const int row = __shfl_sync(~0u, own_row, __ffs(left) - 1);
        factors[i] = __shfl_sync(~0u, own_factor, __ffs(left) - 1);
#pragma unroll
        for (int n = 0; n < kOctets; ++n) {
          octets[i][n] = col(n) < cols
                             ? Octet<kType>::load(vector_at<kType>(step.source, row, col(n)))
                             : Octet<kType>{};
        }
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (i >= count) break;
#pragma unroll
        for (int j = 0; j < 8 * kOctets; ++j) {
          sums[j / 8][j % 8] = fmaf(octets[i][j / 8][j % 8], factors[i], sums[j / 8][j % 8]);
        }
      }
    }
  }
#pragma unroll
  for (int n = 0; n < kOctets; ++n) {
    store_floats(Floats::from([&](int j) { return has_bad_id ? NAN : sums[n][j]; }), step.out,
                 token, col(n));
  }
}

template <int kRows>
void launch_combine(const steps::Combine& step, cudaStream_t stream) {
  const int64_t warps = step.out.rows * ceil_div(step.out.cols, 256 * 8 / kRows);
  launch(
      step.source.type == Type::kBF16 ? combine<Type::kBF16, kRows> : combine<Type::kFP16, kRows>,
      "combining the experts' rows", {dim3(ceil_div(warps, kWarps)), 32 * kWarps}, stream, step);
}

}  // namespace

void steps::Combine::queue(const Context& context) const {
  // Where most choices go to other ranks, a token has too few rows to keep the memory busy.
  const bool has_few_rows =
      source.rows <= 3 * out.rows && out.rows >= current_device_info().num_sms;
  (has_few_rows ? launch_combine<4> : launch_combine<8>)(*this, context.stream);
}

}  // namespace fp8overlap
