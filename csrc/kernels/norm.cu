// A norm's two passes over whole rows: its statistics, and its gradients.
//
// A block takes rows in turn, and loads the next while it works on one. Each thread keeps the same
// columns throughout, so their weights and sums stay in registers. The columns that a block holds
// are its panel. Of a row that is wider, it reads the rest again whenever it needs it.
//
// The kernels' FP32 instances take matrices of any types and strides. The 16-bit ones, which hold
// twice the columns, take only aligned matrices of their own type.
#include <algorithm>

#include "cuda/context.h"
#include "kernels/formulas.cuh"
#include "kernels/launch.cuh"

namespace fp8overlap {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kMaxWarps = kMaxThreads / 32;

// Eight of a norm's effective weights, from their stored bits. They are zero beyond the last
// column.
__device__ __forceinline__ Floats weights_from(const Floats& bits, const steps::Normalized& norm,
                                               int col) {
  const Floats stored = widen(bits, norm.weight.type);
  const int count = static_cast<int>(norm.x.cols) - col;
  return Floats::from([&](int i) { return i < count ? stored[i] + weight_offset(norm) : 0.f; });
}

__device__ __forceinline__ Floats load_weights(const steps::Normalized& norm, int col) {
  return weights_from(load_bits(norm.weight, 0, col), norm, col);
}

// Has L2 fetch a row, which takes no registers. It is only a hint, so odd rows go without.
__device__ __forceinline__ void prefetch_row([[maybe_unused]] const Matrix& matrix,
                                             [[maybe_unused]] int64_t row) {
#if __CUDA_ARCH__ >= 900
  const char* at = matrix.at<char>(row);
  const int num_bytes = matrix.line_bytes() / 16 * 16;
  if (num_bytes && !matrix.column_major() && reinterpret_cast<uintptr_t>(at) % 16 == 0) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(at), "r"(num_bytes));
  }
#endif
}

// Combines a value of every thread in a fixed order, for all of them.
template <int kValues>
class BlockReduction {
 public:
  using Shared = float[2][kValues][kMaxWarps];

  __device__ __forceinline__ explicit BlockReduction(Shared& shared) : shared_(shared) {}

  template <typename Combine>
  __device__ __forceinline__ void operator()(float (&values)[kValues], Combine combine) {
    // The two halves take turns, so that one barrier is enough.
    auto& warps = shared_[turn_ ^= 1];
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      values[i] = combine_lanes<32>(values[i], combine);
      if (threadIdx.x % 32 == 0) warps[i][threadIdx.x / 32] = values[i];
    }
    __syncthreads();
    const int warp = threadIdx.x % kMaxWarps;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      values[i] = combine_lanes<kMaxWarps>(warp < blockDim.x / 32 ? warps[i][warp] : 0.f, combine);
    }
  }

 private:
  Shared& shared_;
  int turn_ = 0;
};

template <Type kType>
constexpr bool kGeneral = kType == Type::kFP32;

// Starts to load an octet of one of the matrix's rows. `converted` then gives its values.
template <Type kType>
__device__ __forceinline__ Octet<kType> fetch(const Matrix& matrix, int64_t row, int col) {
  if constexpr (kGeneral<kType>) {
    return load_bits(matrix, row, col);
  } else {
    const char* at = vector_at<kType>(matrix, row, col);
    return col < static_cast<int>(matrix.cols) ? Octet<kType>::load(at) : Octet<kType>{};
  }
}

template <Type kType>
__device__ __forceinline__ Octet<kType> converted(const Octet<kType>& bits, const Matrix& matrix) {
  if constexpr (kGeneral<kType>) {
    return widen(bits, matrix.type);
  } else {
    return bits;
  }
}

template <Type kType>
constexpr int kStatisticsOctets = kGeneral<kType> ? 2 : 4;

template <Type kType>
__global__ void __launch_bounds__(kMaxThreads)
    find_statistics(const __grid_constant__ steps::NormStatistics step) {
  constexpr int kOctets = kStatisticsOctets<kType>;
  __shared__ BlockReduction<1>::Shared shared;
  BlockReduction<1> reduce(shared);
  wait_for_prerequisites();
  launch_dependents();
  const steps::Normalized& norm = step.norm;
  const int cols = norm.x.cols;
  const float share = 1.f / cols;
  Octet<kType> held[kOctets], next[kOctets];
  Floats weights[kOctets], biases[kOctets];
  const auto load_next = [&](int64_t row) {
    if (row >= norm.x.rows) return;
#pragma unroll
    for (int n = 0; n < kOctets; ++n) next[n] = fetch<kType>(norm.x, row, octet_col(n));
  };
  load_next(blockIdx.x);
#pragma unroll
  for (int n = 0; n < kOctets; ++n) {
    weights[n] = load_bits(norm.weight, 0, octet_col(n));
    biases[n] = load_bits(norm.bias, 0, octet_col(n));
  }
#pragma unroll
  for (int n = 0; n < kOctets; ++n) {
    weights[n] = weights_from(weights[n], norm, octet_col(n));
    biases[n] = widen(biases[n], norm.bias.type);
  }
  float largest[1] = {};
  for (int64_t row = blockIdx.x; row < norm.x.rows; row += gridDim.x) {
#pragma unroll
    for (int n = 0; n < kOctets; ++n) held[n] = converted(next[n], norm.x);
    load_next(row + gridDim.x);
    // Calls `action(x, its column, weights, biases)` on all of this thread's octets.
    const auto for_each_octet = [&](auto action) {
#pragma unroll
      for (int n = 0; n < kOctets; ++n) {
        held[n].forget_values();
        action(held[n], octet_col(n), weights[n], biases[n]);
      }
#pragma unroll 1
      for (int col = octet_col(kOctets); kGeneral<kType> && col < cols; col += 8 * blockDim.x) {
        action(converted(fetch<kType>(norm.x, row, col), norm.x), col, load_weights(norm, col),
               load_floats(norm.bias, 0, col));
      }
    };
    const auto mean_of = [&](auto term) {
      float sum[1] = {};
      for_each_octet([&](const Octet<kType>& x, int col, const Floats&, const Floats&) {
#pragma unroll
        for (int i = 0; i < 8; ++i) sum[0] += term(x[i], col + kGeneral<kType> * i < cols);
      });
      reduce(sum, plus);
      return sum[0] * share;
    };
    Moments moments{};
    float variance;
    if (norm.mean) {
      moments.mean = mean_of([](float x, bool) { return x; });
      variance = mean_of([&](float x, bool inside) {
        const float deviation = inside ? x - moments.mean : 0.f;
        return deviation * deviation;
      });
    } else {
      variance = mean_of([](float x, bool) { return x * x; });
    }
    moments.rstd = rsqrtf(variance + step.eps);
    if (threadIdx.x == 0) {
      if (norm.mean) *norm.mean.at<float>(row) = moments.mean;
      *norm.rstd.at<float>(row) = moments.rstd;
    }
    for_each_octet([&](const Octet<kType>& x, int, const Floats& weight, const Floats& bias) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        largest[0] = larger(largest[0], moments.output(x[i], weight[i], bias[i]));
      }
    });
  }
  reduce(largest, larger);
  with_wide_type(norm.x.type, [&](auto type) {
    const float rounded = Octet<type()>::from([&](int) { return largest[0]; })[0];
    if (threadIdx.x == 0) *step.partials.at<float>(blockIdx.x) = rounded;
  });
}

template <Type kType>
constexpr int kGradientOctets = kGeneral<kType> ? 1 : 2;

// An octet of the norm's input, and of its output's gradient.
template <Type kType>
struct GradientInputs {
  Octet<kType> x, grad;

  __device__ __forceinline__ static GradientInputs load(const steps::NormGradient& step,
                                                        int64_t row, int col) {
    return {fetch<kType>(step.norm.x, row, col), fetch<kType>(step.grad, row, col)};
  }

  __device__ __forceinline__ GradientInputs values(const steps::NormGradient& step) const {
    return {converted(x, step.norm.x), converted(grad, step.grad)};
  }

  // Adds to the row's sums of the weighted gradient, and of that times the normalised input.
  __device__ __forceinline__ void add_to(float (&sums)[2], Moments moments,
                                         const Floats& weights) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float weighted = grad[i] * weights[i];
      sums[0] += weighted, sums[1] += weighted * moments.unit(x[i]);
    }
  }
};

// blockIdx.x is the panel, so that a row's panels run at the same time and meet in L2.
template <Type kType>
__global__ void __launch_bounds__(kMaxThreads)
    find_gradients(const __grid_constant__ steps::NormGradient step) {
  constexpr int kOctets = kGradientOctets<kType>;
  using Inputs = GradientInputs<kType>;
  __shared__ BlockReduction<2>::Shared shared;
  BlockReduction<2> reduce(shared);
  wait_for_prerequisites();
  launch_dependents();
  const steps::Normalized& norm = step.norm;
  const float share = 1.f / static_cast<int>(norm.x.cols);
  const auto own_col = [](int n) { return octet_col(blockIdx.x * kOctets + n); };
  Inputs held[kOctets], next[kOctets];
  Moments next_moments{};
  const auto load_next = [&](int64_t row) {
    if (row < 0) return;
#pragma unroll
    for (int n = 0; n < kOctets; ++n) next[n] = Inputs::load(step, row, own_col(n));
    next_moments = {norm.mean ? *norm.mean.at<float>(row) : 0.f, *norm.rstd.at<float>(row)};
  };
  // Backwards: the gradient's last rows are the likeliest to be in L2.
  int64_t row = norm.x.rows - 1 - blockIdx.y;
  load_next(row);
  Floats weights[kOctets];
#pragma unroll
  for (int n = 0; n < kOctets; ++n) weights[n] = load_weights(norm, own_col(n));
  float weight_sums[kOctets][8] = {}, bias_sums[kOctets][8] = {};
  for (; row >= 0; row -= gridDim.y) {
    const Moments moments = next_moments;
    float sums[2] = {};
#pragma unroll 1
    for (int n = 0; gridDim.x > 1 && n < gridDim.x * kOctets; ++n) {
      if (n / kOctets == blockIdx.x) continue;
      const Inputs other = Inputs::load(step, row, octet_col(n)).values(step);
      other.add_to(sums, moments, load_weights(norm, octet_col(n)));
    }
    Octet<kType> residuals[kOctets];
#pragma unroll
    for (int n = 0; n < kOctets; ++n) held[n] = next[n].values(step);
#pragma unroll
    for (int n = 0; n < kOctets; ++n) residuals[n] = fetch<kType>(step.residual, row, own_col(n));
    load_next(row - gridDim.y);
    if (const int64_t later = row - 2 * gridDim.y; later >= 0 && threadIdx.x == blockDim.x - 1) {
      prefetch_row(norm.x, later);
      prefetch_row(step.grad, later);
    }
#pragma unroll
    for (int n = 0; n < kOctets; ++n) {
      held[n].add_to(sums, moments, weights[n]);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        weight_sums[n][i] += held[n].grad[i] * moments.unit(held[n].x[i]);
        bias_sums[n][i] += held[n].grad[i];
      }
    }
    if (!step.out) continue;
    reduce(sums, plus);
    const float shift = norm.mean ? sums[0] * share : 0.f, slope = sums[1] * share;
#pragma unroll
    for (int n = 0; n < kOctets; ++n) {
      Inputs& inputs = held[n];
      inputs.x.forget_values(), inputs.grad.forget_values();
      const Octet<kType> residual = converted(residuals[n], step.residual);
      const auto dx = [&](int i) {
        const float centred = fmaf(inputs.grad[i], weights[n][i], -shift);
        return fmaf(fmaf(moments.unit(inputs.x[i]), -slope, centred), moments.rstd, residual[i]);
      };
      if constexpr (kGeneral<kType>) {
        store_floats(Floats::from(dx), step.out, row, own_col(n));
      } else if (own_col(n) < static_cast<int>(step.out.cols)) {
        Octet<kType>::from(dx).store(vector_at<kType>(step.out, row, own_col(n)));
      }
    }
  }
#pragma unroll
  for (int n = 0; n < kOctets; ++n) {
    store_octet(Floats::from([&](int i) { return weight_sums[n][i]; }), step.weight_sums,
                blockIdx.y, own_col(n));
    store_octet(Floats::from([&](int i) { return bias_sums[n][i]; }), step.bias_sums, blockIdx.y,
                own_col(n));
  }
}

int threads_for(int64_t cols, int octets) {
  return std::clamp<int64_t>(round_up(ceil_div(cols, 8 * octets), 32), 32, kMaxThreads);
}

// Calls `action` with a tag of the instance that takes these matrices, and those rows.
template <typename Action>
void with_instance(std::initializer_list<Matrix> matrices, int64_t max_cols, Action action) {
  const auto all_are = [&](auto type) {
    return std::all_of(matrices.begin(), matrices.end(), [&](const Matrix& matrix) {
      return !matrix || (matrix.type == type() && matrix.cols % 8 == 0 && matrix.cols <= max_cols &&
                         in_vectors<type()>(matrix, 0));
    });
  };
  if (all_are(TypeTag<Type::kBF16>{})) return action(TypeTag<Type::kBF16>{});
  if (all_are(TypeTag<Type::kFP16>{})) return action(TypeTag<Type::kFP16>{});
  action(TypeTag<Type::kFP32>{});
}

}  // namespace

void steps::NormStatistics::queue(const Context& context) const {
  constexpr int kMaxCols = kMaxThreads * 8 * kStatisticsOctets<Type::kBF16>;
  with_instance({norm.x}, kMaxCols, [&](auto type) {
    const Grid grid{dim3(partials.rows), threads_for(norm.x.cols, kStatisticsOctets<type()>)};
    launch(find_statistics<type()>, "finding a norm's statistics", grid, context.stream, *this);
  });
}

void steps::NormGradient::queue(const Context& context) const {
  const Matrix& x = norm.x;
  with_instance({x, grad, residual, out}, INT32_MAX, [&](auto type) {
    constexpr int kOctets = kGradientOctets<type()>;
    const int threads = threads_for(x.cols, kOctets);
    // Without sums there is nothing that fixes the number of blocks.
    const Matrix& sums = weight_sums ? weight_sums : bias_sums;
    const int64_t resident = current_device_info().num_sms * (kMaxThreads / threads);
    const int64_t num_blocks = sums ? sums.rows : std::clamp<int64_t>(x.rows, 1, resident);
    const dim3 blocks(std::max<int64_t>(ceil_div(x.cols, 8 * kOctets * threads), 1), num_blocks);
    launch(find_gradients<type()>, "finding a norm's gradients", {blocks, threads}, context.stream,
           *this);
  });
}

}  // namespace fp8overlap
