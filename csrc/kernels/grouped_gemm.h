// Both grouped GEMMs in one form, which all of their kernels take.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>

#include "host/steps.h"

namespace fp8overlap {

// For each group, a part of `x` times the transpose of a part of `weight`. In a weight gradient `x`
// is in panels, and holds the output's gradient.
//
// The operands' columns and row strides count bytes, whatever their type, and a step is 128 bytes.
struct GroupedProblem {
  steps::Stack x, weight;
  Matrix out;
  const int* ends;
  int num_groups;
  int cols;           // Those of the output that are computed.
  int k_steps;        // In a weight gradient, the most that the average group can have.
  int weight_blocks;  // Of each group, if the weight is in panels and `x` is not.
  bool fast_accum, accumulate;

  // The most tiles of that many rows that the groups' outputs can have.
  int64_t most_row_tiles(int tile_rows) const {
    if (x.in_panels) return num_groups * ceil_div(x.rows, tile_rows);
    const int64_t groups = std::min<int64_t>(num_groups, out.rows);
    return groups + (out.rows - groups) / tile_rows;
  }
};

void launch_portable_gemm(const GroupedProblem& problem, cudaStream_t stream);

namespace sm90 {

void launch_persistent(const GroupedProblem& problem, cudaStream_t stream);
void launch_few_rows(const GroupedProblem& problem, int tile_rows, const steps::Ids& ids,
                     cudaStream_t stream);

}  // namespace sm90
}  // namespace fp8overlap
