// Copies each token, with its scales, to the rows of its choices. A warp takes one token.
#include "cuda/context.h"
#include "kernels/groups.cuh"
#include "kernels/launch.cuh"

namespace fp8overlap {
namespace {

constexpr int kWarps = 4;
constexpr int kVectors = 4;  // Of 16 bytes, that a thread has in flight.

// Loads go past L1, which knows nothing of what peers write.
__global__ void __launch_bounds__(32 * kWarps)
    spread_rows(const __grid_constant__ steps::SpreadRows step) {
  wait_for_prerequisites();
  launch_dependents();
  const Matrix &source = step.source.data, &target = step.spread.target.data;
  const Scales &source_scales = step.source.scales, &target_scales = step.spread.target.scales;
  const Matrix& rows = step.spread.rows;
  const int token = blockIdx.x * kWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (token >= source.rows) return;
  const int num_vectors = source.line_bytes() / 16;
  const int num_scales =
      source_scales.blockwise() ? ceil_div(source.cols, kBlock) : source_scales.data != nullptr;
  for (int first = 0; first < rows.cols; first += 32) {
    const int own_row = first + lane < rows.cols ? *rows.at<int>(token, first + lane) : kNoRow;
    const unsigned present = __ballot_sync(~0u, own_row >= 0);
    const auto for_each_row = [&](auto put) {
      for (unsigned left = present; left; left &= left - 1) {
        put(__shfl_sync(~0u, own_row, __ffs(left) - 1));
      }
    };
    // A token has fewer scales than vectors, so its scales travel beside its first vectors.
    for (int start = 0, block = lane; present && start < num_vectors; block += 32) {
      const float scale = block < num_scales ? __ldcg(source_scales.at(token, block)) : 0.f;
      uint4 vectors[kVectors];
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const int at = start + 32 * i + lane;
        if (at < num_vectors) vectors[i] = __ldcg(source.at<uint4>(token) + at);
      }
      for_each_row([&](int row) {
        if (block < num_scales) *target_scales.at(row, block) = scale;
#pragma unroll
        for (int i = 0; i < kVectors; ++i) {
          const int at = start + 32 * i + lane;
          if (at < num_vectors) target.at<uint4>(row)[at] = vectors[i];
        }
      });
      start += 32 * kVectors;
    }
  }
}

}  // namespace

void steps::SpreadRows::queue(const Context& context) const {
  launch(spread_rows, "copying tokens to their experts",
         {dim3(ceil_div(source.data.rows, kWarps)), 32 * kWarps}, context.stream, *this);
}

}  // namespace fp8overlap
