// A norm and its cast in one launch of low latency. A block holds a row in its registers.
#include "cuda/context.h"
#include "kernels/rows.cuh"

namespace fp8overlap {
namespace {

constexpr int kMaxThreads = 1024, kOctets = 2;

template <Type kType>
__global__ void __launch_bounds__(kMaxThreads)
    norm_cast(const __grid_constant__ steps::NormCast step) {
  __shared__ float warps[3][32];
  const steps::Normalized& norm = step.norm;
  const int row = blockIdx.x, cols = norm.x.cols;
  wait_for_prerequisites();
  launch_dependents();
  RowPart<kType, kOctets, true> part, weights, biases;
  part.load(norm.x, row, 0);
  // An absent matrix has no columns, and so reads as zeros.
  weights.load(norm.weight, 0, 0), biases.load(norm.bias, 0, 0);
  const auto mean_of = [&](auto term, float (&room)[32]) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8 * kOctets; ++i) {
      if (part.col(0, i / 8) < cols) sum += term(part.octets[i / 8][i % 8]);
    }
    const auto sum_of_warp = [](float value) { return combine_lanes<32>(value, plus); };
    return combine_row(sum, room, sum_of_warp) / cols;
  };
  const float mean = norm.mean ? mean_of([](float x) { return x; }, warps[0]) : 0;
  const float variance = mean_of([&](float x) { return (x - mean) * (x - mean); }, warps[1]);
  const Moments moments{mean, rsqrtf(variance + step.eps)};
  if (threadIdx.x == 0) {
    *norm.rstd.at<float>(row) = moments.rstd;
    if (norm.mean) *norm.mean.at<float>(row) = mean;
  }
#pragma unroll
  for (int n = 0; n < kOctets; ++n) {
    Octet<kType>& x = part.octets[n];
    if (part.col(0, n) >= cols) break;
    x = Octet<kType>::from([&](int i) {
      return moments.output(x[i], weights.octets[n][i] + weight_offset(norm), biases.octets[n][i]);
    });
  }
  float amax = 0;
  if (step.target.scales.scaling == Scaling::kRow) {
    amax = combine_row(largest_of(part.octets), warps[2], largest_of_warp);
  }
  part.store(step.target, amax, true, 0, [&](auto put) { put(step.target, row); });
}

}  // namespace

void steps::NormCast::queue(const Context& context) const {
  const int64_t octets = norm.x.cols / 8;
  if (octets > kMaxThreads * kOctets) throw std::logic_error("a norm's row is too long to cast");
  // Few rows are done soonest by many threads, and many rows with more loads in flight.
  const int64_t share = norm.x.rows < current_device_info().num_sms ? 1 : kOctets;
  const int threads = std::min<int64_t>(round_up(ceil_div(octets, share), 32), kMaxThreads);
  launch(norm.x.type == Type::kBF16 ? norm_cast<Type::kBF16> : norm_cast<Type::kFP16>,
         "casting a norm", {dim3(norm.x.rows), dim3(threads)}, context.stream, *this);
}

}  // namespace fp8overlap
