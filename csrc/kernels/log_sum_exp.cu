// The passes of a cross-entropy loss over the logits. They read the logits in their own type.
#include <cfloat>

#include "cuda/context.h"
#include "kernels/launch.cuh"
#include "kernels/octets.cuh"

namespace fp8overlap {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
// Octets that a thread loads before it waits for any.
constexpr int kInFlight = 4;
constexpr int kChunkCols = 8 * kInFlight * kThreads;

template <Type kType>
__device__ __forceinline__ void load_chunk(Octet<kType> (&octets)[kInFlight], const Matrix& logits,
                                           int64_t row, int chunk) {
#pragma unroll
  for (int n = 0; n < kInFlight; ++n) {
    octets[n] = load_octet<kType>(logits, row, octet_col(chunk * kInFlight + n));
  }
}

// A sum of exponentials, as `sum * exp(largest)`.
struct Exponentials {
  float largest = -FLT_MAX, sum = 0;

  __device__ __forceinline__ void raise_to(float value) {
    const float larger = fmaxf(largest, value);
    sum *= __expf(largest - larger);
    largest = larger;
  }

  __device__ __forceinline__ void add_warp() {
    raise_to(combine_lanes<32>(largest, [](float a, float b) { return fmaxf(a, b); }));
    sum = combine_lanes<32>(sum, plus);
  }
};

// A block takes one row.
template <Type kType>
__global__ void __launch_bounds__(kThreads)
    log_sum_exp(const __grid_constant__ steps::LogSumExp step) {
  __shared__ float2 warps[kWarps];
  wait_for_prerequisites();
  launch_dependents();
  const int64_t row = gridDim.x - 1 - blockIdx.x;  // The GEMM has left the last rows in L2.
  const int cols = step.logits.cols, lane = threadIdx.x % 32;
  const int64_t target = *step.targets.at<int64_t>(row);
  Exponentials total;
  for (int chunk = 0; chunk * kChunkCols < cols; ++chunk) {
    Octet<kType> octets[kInFlight];
    load_chunk(octets, step.logits, row, chunk);
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      const int count = cols - octet_col(chunk * kInFlight + n);
      float values[8], largest = -INFINITY;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        values[i] = i < count ? octets[n][i] : -INFINITY;
        largest = fmaxf(largest, values[i]);
      }
      total.raise_to(largest);
      for (float value : values) total.sum += __expf(value - total.largest);
    }
  }
  total.add_warp();
  if (lane == 0) warps[threadIdx.x / 32] = {total.largest, total.sum};
  __syncthreads();
  if (threadIdx.x >= 32) return;
  total = lane < kWarps ? Exponentials{warps[lane].x, warps[lane].y} : Exponentials{};
  total.add_warp();
  if (lane) return;
  *step.totals.at<float>(row) = total.largest + logf(total.sum);
  const bool is_here = target >= 0 && target < cols;
  *step.chosen.at<float>(row) = is_here ? Element(step.logits, row, target).value(kType) : 0.f;
}

// A block takes one chunk of a row.
template <Type kType>
__global__ void __launch_bounds__(kThreads)
    log_sum_exp_gradient(const __grid_constant__ steps::LogSumExpGradient step) {
  wait_for_prerequisites();
  launch_dependents();
  const int64_t row = blockIdx.x;
  Octet<kType> octets[kInFlight];
  load_chunk(octets, step.logits, row, blockIdx.y);
  const int64_t target = *step.targets.at<int64_t>(row);
  const int target_col = target >= 0 && target < step.logits.cols ? target : -1;
  const float stored = *step.totals.at<float>(row), total = stored == -INFINITY ? 0.f : stored;
  const float total_grad = *step.totals_grad.at<float>(row);
  const float chosen_grad = *step.chosen_grad.at<float>(row);
#pragma unroll
  for (int n = 0; n < kInFlight; ++n) {
    const int col = octet_col(blockIdx.y * kInFlight + n);
    const auto gradient = [&](int i) {
      return __expf(octets[n][i] - total) * total_grad + (col + i == target_col ? chosen_grad : 0);
    };
    store_octet(Octet<kType>::from(gradient), step.out, row, col);
  }
}

}  // namespace

void steps::LogSumExp::queue(const Context& context) const {
  with_type(logits.type, [&](auto type) {
    if constexpr (!is_fp8(type())) {
      launch(log_sum_exp<type()>, "adding up the logits' exponentials",
             {dim3(logits.rows), kThreads}, context.stream, *this);
    }
  });
}

void steps::LogSumExpGradient::queue(const Context& context) const {
  with_type(logits.type, [&](auto type) {
    if constexpr (!is_fp8(type())) {
      launch(log_sum_exp_gradient<type()>, "computing the logits' gradient",
             {dim3(logits.rows, ceil_div(logits.cols, kChunkCols)), kThreads}, context.stream,
             *this);
    }
  });
}

}  // namespace fp8overlap
