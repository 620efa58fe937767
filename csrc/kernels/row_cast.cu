// Casts a matrix, or an activation's result, with a scale for each row. A block holds a whole row
// in its registers, so the source is read once. The bits are those of amax.cu and cast.cu.
#include <algorithm>

#include "cuda/context.h"
#include "kernels/launch.cuh"
#include "kernels/sources.cuh"

namespace fp8overlap {
namespace {

constexpr int kMaxThreads = 1024;
// The octets that a thread holds of each input. _schedule/casts.py has the limit that follows.
constexpr int octets_of(Type type) { return 8 / size_of(type); }

struct RowCastParams {
  steps::Activated source;  // A stored matrix is its `x`.
  Operand target;
  bool power_of_two;
};

template <Type kType, int kCount>
__device__ __forceinline__ void load_row(Octet<kType> (&octets)[kCount], const Matrix& matrix,
                                         int64_t row) {
  const char* start = vector_at<kType>(matrix, row, 0);
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    const int col = octet_col(n);
    const bool inside = col < static_cast<int>(matrix.cols);
    octets[n] = inside ? Octet<kType>::load(start + col * size_of(kType)) : Octet<kType>{};
  }
}

// Turns a row of `x` into that of the result.
template <Type kType, int kCount>
__device__ __forceinline__ void activate_row(Octet<kType> (&octets)[kCount],
                                             const steps::Activated& source, int64_t row) {
  Octet<kType> factors[kCount];
  if (source.factor) {
    load_row(factors, source.factor, row);
  } else {
#pragma unroll
    for (auto& factor : factors) factor = Octet<kType>::from([](int) { return 1.f; });
  }
  with_activation(source.activation, [&](auto activation) {
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      octets[n].forget_values(), factors[n].forget_values();
      octets[n] = Octet<kType>::from(
          [&](int i) { return activate<activation()>(octets[n][i]).value * factors[n][i]; });
    }
  });
}

__device__ __forceinline__ float largest_of_row(float magnitude) {
  __shared__ float warps[kMaxThreads / 32];
  const int lane = threadIdx.x % 32;
  magnitude = largest_of_warp(magnitude);
  if (lane == 0) warps[threadIdx.x / 32] = magnitude;
  __syncthreads();
  return largest_of_warp(lane < blockDim.x / 32 ? warps[lane] : 0.f);
}

template <Type kType, bool kActivates>
__global__ void __launch_bounds__(kMaxThreads)
    row_cast(const __grid_constant__ RowCastParams params) {
  wait_for_prerequisites();
  launch_dependents();
  // Backwards: the kernel before this one has left the last rows in L2.
  const int64_t row = gridDim.x - 1 - blockIdx.x;
  Octet<kType> octets[octets_of(kType)];
  load_row(octets, params.source.x, row);
  if constexpr (kActivates) activate_row(octets, params.source, row);
  const float amax = largest_of_row(largest_of(octets));
  const Matrix& out = params.target.data;
  with_fp8_type(out.type, [&](auto type) {
    const float scale = scale_for<type()>(amax, params.power_of_two), inverse = __frcp_rn(scale);
    if (threadIdx.x == 0) *params.target.scales.at(row) = scale;
#pragma unroll
    for (int n = 0; n < octets_of(kType); ++n) {
      if (octet_col(n) >= static_cast<int>(out.cols)) break;
      octets[n].forget_values();
      Octet<type()>::from([&](int i) {
        return scaled(octets[n][i], inverse);
      }).store(vector_at<type()>(out, row, octet_col(n)));
    }
  });
}

}  // namespace

void steps::RowCast::queue(const Context& context) const {
  if (source.normalized.x || source.activated.grad) {
    throw std::logic_error("a row cast computes no norm and no gradient");
  }
  const bool activates = !source.stored.data;
  RowCastParams params{source.activated, target, power_of_two};
  params.source.x = matrix_of(source);
  const int64_t rows = target.data.rows, octets = target.data.cols / 8;
  with_type(params.source.x.type, [&](auto type) {
    if constexpr (is_fp8(type())) {
      throw std::logic_error("a row cast takes no FP8 source");
    } else {
      if (octets > kMaxThreads * octets_of(type())) throw std::logic_error("a row is too long");
      // Few rows leave SMs idle, and are done soonest by many threads.
      const int share = rows < current_device_info().num_sms ? 1 : octets_of(type());
      const int threads = std::min<int64_t>(round_up(ceil_div(octets, share), 32), kMaxThreads);
      launch(activates ? row_cast<type(), true> : row_cast<type(), false>, "casting to FP8",
             {dim3(rows), threads}, context.stream, params);
    }
  });
}

}  // namespace fp8overlap
