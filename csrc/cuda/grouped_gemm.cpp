// Hands the two grouped GEMMs to the kernel that their planner chose.
#include "kernels/grouped_gemm.h"

#include <stdexcept>

#include "cuda/context.h"

namespace fp8overlap {
namespace {

steps::Stack in_bytes(steps::Stack stack) {
  Matrix& data = stack.operand.data;
  data.cols *= size_of(data.type), data.row_stride *= size_of(data.type);
  return stack;
}

// How many blocks of 128 rows an operand's panels hold.
int num_blocks(const steps::Stack& panels) {
  return panels.operand.data.rows / panels.rows / size_of(panels.operand.data.type);
}

GroupedProblem problem_of(const steps::Stack& x, const steps::Stack& weight, const Matrix& ends,
                          const Matrix& out, bool fast_accum) {
  GroupedProblem problem{};
  problem.x = in_bytes(x), problem.weight = in_bytes(weight), problem.out = out;
  problem.ends = ends.at<int>(0), problem.num_groups = ends.cols;
  problem.cols = weight.rows, problem.fast_accum = fast_accum;
  if (weight.in_panels) problem.weight_blocks = num_blocks(weight) / problem.num_groups;
  problem.k_steps = x.in_panels ? problem.weight_blocks * size_of(x.operand.data.type)
                                : ceil_div(problem.x.operand.data.cols, kBlock);
  return problem;
}

void launch(const GroupedProblem& problem, bool hopper, [[maybe_unused]] const steps::FewRows& few,
            cudaStream_t stream) {
  if (!hopper) return launch_portable_gemm(problem, stream);
#ifdef FO_WITH_HOPPER
  few.tile_rows ? sm90::launch_few_rows(problem, few.tile_rows, few.ids, stream)
                : sm90::launch_persistent(problem, stream);
#else
  throw std::logic_error("this build has no Hopper kernels");
#endif
}

}  // namespace

void steps::GroupedGemm::queue(const Context& context) const {
  // The groups' matrices stay as far apart as they were, and each starts further down.
  Stack lower = weight;
  auto& [data, scales] = lower.operand;
  data = data.take_rows(first_col, data.rows - first_col);
  scales.data = scales.at(first_col);
  GroupedProblem problem = problem_of({x}, lower, ends, out, fast_accum);
  problem.cols = std::min<int64_t>(weight.rows - first_col, out.cols);
  launch(problem, hopper, few_rows, context.stream);
}

void steps::GroupedWeightGrad::queue(const Context& context) const {
  GroupedProblem problem = problem_of(grad, x, ends, out, fast_accum);
  problem.accumulate = accumulate;
  launch(problem, hopper, {}, context.stream);
}

}  // namespace fp8overlap
