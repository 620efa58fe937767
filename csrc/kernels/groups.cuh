// Finds an expert's rows, and its parts of a grouped GEMM's matrices, from where the groups end.
// _schedule/expert_steps.py explains the layouts.
#pragma once

#include "kernels/grouped_gemm.h"

namespace fp8overlap {

// What a choice has in place of a row.
constexpr int kNoRow = -1, kBadId = -2;

struct Span {
  int start, count;

  __device__ __forceinline__ static Span of(const int* ends, int group) {
    const int start = group ? ends[group - 1] : 0;
    return {start, ends[group] - start};
  }
};

__device__ __forceinline__ int first_block(int first_row, int group) {
  return first_row / kBlock + group;
}

// The sum of a value over this lane and those before it.
__device__ __forceinline__ int running_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(~0u, value, distance);
    if (threadIdx.x % 32 >= distance) value += earlier;
  }
  return value;
}

// A whole warp turns the groups' counts, in shared memory, into their ends.
__device__ __forceinline__ void accumulate_counts(int* counts, int num_groups) {
  for (int first = 0, rows = 0; first < num_groups; first += 32) {
    const int group = first + threadIdx.x % 32;
    const int end = rows + running_sum(group < num_groups ? counts[group] : 0);
    if (group < num_groups) counts[group] = end;
    rows = __shfl_sync(~0u, end, 31);
  }
}

// The group of one of the choices, or what it has in place of a row. It reads past L1, so that a
// kernel may call it before the previous one has ended.
__device__ __forceinline__ int expert_of(const steps::Ids& ids, uint32_t choice, int num_groups) {
  const Matrix& matrix = ids.matrix;
  const uint32_t top_k = matrix.cols, token = choice / top_k;
  if (token >= matrix.rows) return kNoRow;
  const char* at = matrix.at<char>(token, choice % top_k);
  const int64_t id = matrix.type == Type::kInt64 ? __ldcg(reinterpret_cast<const int64_t*>(at))
                                                 : __ldcg(reinterpret_cast<const int*>(at));
  if (id < -1 || id > ids.num_experts) return kBadId;
  const int group = id - ids.first;
  return group >= 0 && group < num_groups ? group : kNoRow;
}

// Where the scales of one of a stack's matrices start, if those lie one below the other.
__device__ __forceinline__ int first_scale(const Scales& scales, int group, int rows) {
  const int scale_rows = scales.scaling == Scaling::kTensor    ? 1
                         : scales.scaling == Scaling::k128x128 ? (rows + kBlock - 1) / kBlock
                                                               : rows;
  return group * scale_rows * static_cast<int>(scales.row_stride);
}

// One group's product.
struct GroupProduct {
  // An operand's first row in its matrix, and the offset of its first scale.
  struct Start {
    int top, scales;
  };
  Start x, weight;
  int out_top, rows, k_steps;

  GroupProduct() = default;
  __device__ __forceinline__ GroupProduct(const GroupedProblem& problem, int group, Span span) {
    const steps::Stack& stack = problem.weight;
    if (problem.x.in_panels) {
      const int block = first_block(span.start, group);
      x = panels_from(problem.x, group, block), weight = panels_from(stack, group, block);
      rows = problem.x.rows, out_top = group * rows;
      // An empty group has one block of zeros, which gives its gradient.
      k_steps = max(1, (span.count * size_of(stack.operand.data.type) + kBlock - 1) / kBlock);
      return;
    }
    x = {span.start, span.start * static_cast<int>(problem.x.operand.scales.row_stride)};
    weight = stack.in_panels
                 ? panels_from(stack, group, group * problem.weight_blocks)
                 : Start{group * stack.rows, first_scale(stack.operand.scales, group, stack.rows)};
    out_top = span.start, rows = span.count, k_steps = problem.k_steps;
  }

 private:
  __device__ __forceinline__ static Start panels_from(const steps::Stack& stack, int group,
                                                      int block) {
    const Scales& scales = stack.operand.scales;
    return {block * size_of(stack.operand.data.type) * stack.rows,
            scales.scaling == Scaling::kTensor ? group * static_cast<int>(scales.row_stride)
                                               : block * static_cast<int>(scales.col_stride)};
  }
};

// A whole warp walks through the groups' tiles, with a lane for each of 32 groups at a time.
class GroupWalk {
 public:
  // The tile that `seek` has found: its group's product, and its number within that.
  GroupProduct product;
  int index;

  // Each group has `col_tiles` tiles for every `tile_rows` rows of its output. `ends` are the
  // problem's, or a copy of them.
  __device__ __forceinline__ GroupWalk(const GroupedProblem& problem, const int* ends,
                                       int tile_rows, int col_tiles)
      : problem_(problem), ends_(ends), tile_rows_(tile_rows), col_tiles_(col_tiles) {}

  // The number of all groups' tiles.
  __device__ __forceinline__ int count() const {
    int tiles = 0;
    for (int group = threadIdx.x % 32; group < problem_.num_groups; group += 32) {
      tiles += num_tiles(Span::of(ends_, group));
    }
    return __reduce_add_sync(~0u, tiles);
  }

  // Finds the n-th tile, or returns false if there are fewer. `n` must not decrease.
  __device__ __forceinline__ bool seek(int n) {
    for (int before; n >= (before = __shfl_sync(~0u, end_tile_, 31));) {
      if ((first_group_ += 32) >= problem_.num_groups) return false;
      const int group = first_group_ + threadIdx.x % 32;
      const bool exists = group < problem_.num_groups;
      span_ = exists ? Span::of(ends_, group) : Span{};
      end_tile_ = before + running_sum(exists ? num_tiles(span_) : 0);
    }
    const int lane = __ffs(__ballot_sync(~0u, n < end_tile_)) - 1;
    const Span span{__shfl_sync(~0u, span_.start, lane), __shfl_sync(~0u, span_.count, lane)};
    product = GroupProduct(problem_, first_group_ + lane, span);
    index = n - __shfl_sync(~0u, end_tile_, lane) + num_tiles(span);
    return true;
  }

 private:
  __device__ __forceinline__ int num_tiles(Span span) const {
    const int rows = problem_.x.in_panels ? problem_.x.rows : span.count;
    return (rows + tile_rows_ - 1) / tile_rows_ * col_tiles_;
  }

  const GroupedProblem& problem_;
  const int* const ends_;
  const int tile_rows_, col_tiles_;
  int first_group_ = -32;
  // Of this lane's group: its rows, and the tiles up to its last.
  Span span_{};
  int end_tile_ = 0;
};

}  // namespace fp8overlap
