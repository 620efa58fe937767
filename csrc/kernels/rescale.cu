// Applies scales outside a GEMM: to an FP8 operand, which dequantises it, or to a product of
// unscaled operands. A thread takes eight columns of several rows, so it reads their factors once.
#include "cuda/context.h"
#include "kernels/launch.cuh"
#include "kernels/numbers.cuh"

namespace fp8overlap {
namespace {

constexpr int kThreads = 256;
constexpr int kRows = 4;

struct RescaleParams {
  Operand source;
  Matrix factors, bias, out;
  bool accumulate;
};

template <Type kSource, Type kOut>
__global__ void __launch_bounds__(kThreads) rescale(const __grid_constant__ RescaleParams params) {
  const Matrix &source = params.source.data, &out = params.out;
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x, per_row = ceil_div(out.cols, 8);
  const int64_t top = int64_t{index / per_row} * kRows, col = index % per_row * 8;
  const bool whole = col + 4 < out.cols;  // A row of FP32 values may end after four.
  wait_for_prerequisites();
  launch_dependents();
  if (top >= out.rows) return;

  Octet<kSource> values[kRows];
  float scales[kRows], factors[8];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int64_t row = min(top + i, out.rows - 1);
    values[i] = Octet<kSource>::load(source.at<char>(row, col), whole);
    scales[i] = __ldcg(params.source.scales.at(row, col / kBlock));
  }
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    factors[j] = params.factors && (j < 4 || whole) ? *params.factors.at<float>(0, col + j) : 1.f;
  }
  const auto bias =
      params.bias ? Octet<kOut>::load(params.bias.at<char>(0, col), whole) : Octet<kOut>{};
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (top + i >= out.rows) break;
    char* at = out.at<char>(top + i, col);
    const auto old = params.accumulate ? Octet<kOut>::load(at, whole) : Octet<kOut>{};
    Octet<kOut>::from([&](int j) {
      return values[i][j] * scales[i] * factors[j] + bias[j] + old[j];
    }).store(at, whole);
  }
}

struct ScalarParams {
  float* target;
  float value;
};

__global__ void set_scalar(const ScalarParams params) {
  wait_for_prerequisites();
  launch_dependents();
  *params.target = params.value;
}

}  // namespace

void steps::Rescale::queue(const Context& context) const {
  const int64_t threads = ceil_div(out.rows, kRows) * ceil_div(out.cols, 8);
  if (threads > INT32_MAX) throw std::invalid_argument("a matrix is too large. Split the call.");
  const RescaleParams params{source, factors, bias, out, accumulate};
  with_type(source.data.type, [&](auto from) {
    with_type(out.type, [&](auto to) {
      constexpr Type kFrom = decltype(from)::value, kTo = decltype(to)::value;
      if constexpr (kTo == Type::kBF16 || (kFrom == Type::kFP32 && !is_fp8(kTo))) {
        launch(rescale<kFrom, kTo>, "applying scales",
               {dim3(ceil_div(threads, kThreads)), kThreads}, context.stream, params);
      } else {
        throw std::logic_error("scales are applied from FP32 or into bf16");
      }
    });
  });
}

void steps::SetScalar::queue(const Context& context) const {
  launch(set_scalar, "setting a scale", {dim3(1), 1}, context.stream,
         ScalarParams{target.at<float>(0), value});
}

}  // namespace fp8overlap
