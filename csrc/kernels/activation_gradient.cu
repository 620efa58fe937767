// The backward pass of the experts' activation and routing weights, row by row.
#include "cuda/context.h"
#include "kernels/rows.cuh"

namespace fp8overlap {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kOctets = 4;  // That a thread holds of each matrix.

struct GradientParams {
  steps::Activated source;
  Matrix choices, weights, weight_grads;
  Operand results[3];  // In the order of steps::Result.
  RowWalk walk;
  // The registers hold too few rows to keep the memory busy while those are computed. So each row
  // fetches into L2 the one that is this many further on: half of those that the GPU holds.
  int rows_ahead;
};

// Turns the parts of gate, up and the gradient into those of the three results. Returns their share
// of the routing weight's gradient.
template <steps::Activation kActivation, typename Part>
__device__ __forceinline__ float differentiate(Part (&parts)[3], int cols, float weight) {
  float weight_grad = 0;
#pragma unroll
  for (int n = 0; n < kOctets; ++n) {
    if (!Part::is_used(n, cols)) break;
#pragma unroll
    for (Part& part : parts) part.octets[n].forget_values();
#pragma unroll
    for (int pair = 0; pair < 8; pair += 2) {
      float results[3][2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto input = [&](int which) { return parts[which].octets[n][pair + i]; };
        const auto [value, slope] = activate<kActivation>(input(0));
        const float product = value * input(1), grad = input(2) * weight;
        weight_grad = fmaf(product, input(2), weight_grad);
        results[0][i] = product * weight;
        results[1][i] = grad * input(1) * slope;
        results[2][i] = grad * value;
      }
#pragma unroll
      for (int i = 0; i < 3; ++i) parts[i].octets[n].set_pair(pair, results[i][0], results[i][1]);
    }
  }
  return weight_grad;
}

__device__ __forceinline__ void prefetch_row(const Matrix& matrix, int row) {
  constexpr int kLineCols = 64;
  for (int col = threadIdx.x * kLineCols; col < matrix.cols; col += blockDim.x * kLineCols) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(vector_at<Type::kBF16>(matrix, row, col)));
  }
}

template <Type kType, bool kRegular>
__global__ void __launch_bounds__(kMaxThreads)
    activation_gradient(const __grid_constant__ GradientParams params) {
  __shared__ float warps[3][32];
  wait_for_prerequisites();
  launch_dependents();
  const int row = params.walk.row();
  if (row < 0) return;
  const steps::Activated& source = params.source;
  const uint32_t choice = *params.choices.at<int>(row), top_k = params.weights.cols;
  RowPart<kType, kOctets, kRegular> parts[3];
  float value_amax = 0, grad_amax = 0, share = 0, weight_grad = 0;
  params.walk.run<kRegular>(
      [&](int chunk) {
        parts[0].load(source.x, row, chunk);
        parts[1].load_factor(source, row, chunk);
        parts[2].load(source.grad, row, chunk);
        const Element weight(params.weights, choice / top_k, choice % top_k);
        if (const int next = row - params.rows_ahead; next >= 0 && next < row) {
          prefetch_row(source.x, next), prefetch_row(source.factor, next);
          prefetch_row(source.grad, next);
        }
        with_activation(source.activation, [&](auto activation) {
          share =
              differentiate<activation()>(parts, source.x.cols, weight.value(params.weights.type));
        });
      },
      [&] {
        weight_grad += share;
        value_amax = larger(value_amax, largest_of(parts[0].octets));
        grad_amax = larger(grad_amax, largest_of(parts[1].octets));
        if (source.factor) grad_amax = larger(grad_amax, largest_of(parts[2].octets));
      },
      [&] {
        value_amax = combine_row(value_amax, warps[0], largest_of_warp);
        grad_amax = combine_row(grad_amax, warps[1], largest_of_warp);
        weight_grad = combine_row(weight_grad, warps[2],
                                  [](float value) { return combine_lanes<32>(value, plus); });
        if (params.weight_grads && threadIdx.x == 0) {
          params.weight_grads.at<float>(0)[choice] = weight_grad;
        }
      },
      [&](int chunk) {
#pragma unroll
        for (int i = 0; i < 3; ++i) {
          const Operand& target = params.results[i];
          if (!target.data) continue;
          parts[i].store(target, i ? grad_amax : value_amax, true, chunk,
                         [&](auto put) { put(target, row); });
        }
      });
}

}  // namespace

void steps::ActivationGradient::queue(const Context& context) const {
  GradientParams params{source, choices, weights, weight_grads, {value}};
  std::copy(grads.begin(), grads.end(), params.results + 1);
  const auto& [first, second, third] = params.results;
  const RowLaunch rows({source.x, source.factor, source.grad, first.data, second.data, third.data},
                       end, kOctets, kMaxThreads);
  params.walk = rows.walk;
  const int rows_an_sm = kMaxThreads / rows.grid.threads.x;
  if (rows.is_regular) params.rows_ahead = rows_an_sm * current_device_info().num_sms / 2;
  const bool is_bf16 = source.x.type == Type::kBF16;
  const auto kernel = rows.is_regular ? (is_bf16 ? activation_gradient<Type::kBF16, true>
                                                 : activation_gradient<Type::kFP16, true>)
                                      : (is_bf16 ? activation_gradient<Type::kBF16, false>
                                                 : activation_gradient<Type::kFP16, false>);
  launch(kernel, "differentiating the experts' activation", rows.grid, context.stream, params);
}

}  // namespace fp8overlap
