// Finds where the experts' rows end: by sorting the tokens' choices, or by checking a caller's
// offsets.
//
// The sort counts. Each warp takes a run of the choices, and a row follows from how many choices of
// its expert come before. No row depends on the order in which warps run, so bits repeat.
#include <algorithm>

#include "cuda/context.h"
#include "kernels/groups.cuh"
#include "kernels/launch.cuh"
#include "kernels/octets.cuh"

namespace fp8overlap {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;

struct RouteParams {
  steps::Route step;
  int num_choices, choices_a_warp;
  // Several blocks need each other's counts, so a first launch leaves only those.
  bool only_counts;
};

__global__ void __launch_bounds__(kThreads) route(const __grid_constant__ RouteParams params) {
  // By warp and expert: first how many choices it has, then how many come before its next one.
  __shared__ int counts[kWarps][kMaxExperts];
  // By expert: first all its choices, then the end of its rows.
  __shared__ int totals[kMaxExperts];
  const steps::Route& step = params.step;
  const int num_experts = step.ends.cols, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  for (int expert = lane; expert < num_experts; expert += 32) counts[warp][expert] = 0;
  __syncwarp();
  wait_for_prerequisites();
  launch_dependents();
  const int first = (blockIdx.x * kWarps + warp) * params.choices_a_warp + lane;
#pragma unroll 4
  for (int i = 0; i < params.choices_a_warp; i += 32) {
    if (const int expert = expert_of(step.ids, first + i, num_experts); expert >= 0) {
      atomicAdd(&counts[warp][expert], 1);
    }
  }
  __syncthreads();

  for (int expert = threadIdx.x; expert < num_experts; expert += kThreads) {
    int before = 0, total = 0;
    if (gridDim.x > 1 && !params.only_counts) {
#pragma unroll 16
      for (int block = 0; block < gridDim.x; ++block) {
        const int count = *step.counts.at<int>(block, expert);
        total += count, before += block < blockIdx.x ? count : 0;
      }
    }
    for (auto& of_warp : counts) {
      const int count = of_warp[expert];
      of_warp[expert] = before, before += count;
    }
    if (params.only_counts) *step.counts.at<int>(blockIdx.x, expert) = before;
    totals[expert] = gridDim.x > 1 ? total : before;
  }
  if (params.only_counts) return;
  __syncthreads();
  if (warp == 0) accumulate_counts(totals, num_experts);
  __syncthreads();
  for (int expert = threadIdx.x; blockIdx.x == 0 && expert < num_experts; expert += kThreads) {
    *step.ends.at<int>(0, expert) = totals[expert];
  }

  for (int choice = first; choice < first + params.choices_a_warp; choice += 32) {
    const int expert = expert_of(step.ids, choice, num_experts);
    const unsigned alike = __match_any_sync(~0u, expert), earlier = alike & ((1u << lane) - 1);
    const int row = expert < 0
                        ? expert
                        : Span::of(totals, expert).start + counts[warp][expert] + __popc(earlier);
    __syncwarp();
    if (expert >= 0 && !earlier) counts[warp][expert] += __popc(alike);
    __syncwarp();
    if (expert >= 0) *step.choices.at<int>(row) = choice;
    if (choice < params.num_choices) step.rows.at<int>(0)[choice] = row;
  }
}

// Every block checks all offsets, and fills its share of the rows after the last.
__global__ void __launch_bounds__(kThreads)
    check_offsets(const __grid_constant__ steps::CheckOffsets step) {
  wait_for_prerequisites();
  launch_dependents();
  const auto offset = [&](int group) { return group < 0 ? 0 : *step.offsets.at<int>(0, group); };
  const int num_groups = step.ends.cols;
  bool is_bad = false;
  for (int group = threadIdx.x; group < num_groups; group += kThreads) {
    is_bad |= offset(group) < offset(group - 1) || offset(group) > step.out.rows;
  }
  is_bad = __syncthreads_or(is_bad);
  for (int group = threadIdx.x; blockIdx.x == 0 && group < num_groups; group += kThreads) {
    *step.ends.at<int>(0, group) = is_bad ? 0 : offset(group);
  }
  const Floats filling = Floats::from([&](int) { return is_bad ? NAN : 0.f; });
  const int64_t end = is_bad ? 0 : offset(num_groups - 1);
  for (int64_t row = end + blockIdx.x; row < step.out.rows; row += gridDim.x) {
    for (int n = 0; octet_col(n) < step.out.cols; ++n) {
      store_floats(filling, step.out, row, octet_col(n));
    }
  }
}

}  // namespace

void steps::Route::queue(const Context& context) const {
  const int num_choices = rows.rows * rows.cols, blocks = counts.rows;
  RouteParams params{*this, num_choices,
                     static_cast<int>(ceil_div(num_choices, blocks * kThreads)) * 32};
  for (int launches = blocks > 1 ? 2 : 1; launches; --launches) {
    params.only_counts = launches == 2;
    launch(route, "sorting tokens by expert", {blocks, kThreads}, context.stream, params);
  }
}

void steps::CheckOffsets::queue(const Context& context) const {
  const int blocks = std::clamp<int64_t>(out.rows, 1, 2 * current_device_info().num_sms);
  launch(check_offsets, "checking offsets", {blocks, kThreads}, context.stream, *this);
}

}  // namespace fp8overlap
