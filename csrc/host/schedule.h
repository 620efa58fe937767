// A schedule, as a list of steps of any kind. Kernels do not include this file: its variants add
// seconds to a file's compilation.
#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "host/steps.h"

namespace fp8overlap {
namespace steps {

using Step =
    std::variant<RecordEvent, WaitEvent, Begin, Share, Finish, Copy, Signal, StreamWaitFlag,
                 KernelWaitFlag, Exchange, SmallCollective, Zero, Repack, Gemm, FusedGemm, Reduce,
                 Rescale, SetScalar, SmallCast, RowCast, Amax, Cast, NormStatistics, NormGradient,
                 SumRows, UpdateAmaxHistory, NormCast, SplitGemm, Attend, Route, CheckOffsets,
                 SpreadRows, LargestScales, GroupCast, GroupedGemm, GroupedWeightGrad,
                 ActivationGradient, Combine, RotateHeads, LogSumExp, LogSumExpGradient>;

// Thousands of schedules are cached, and most of their steps are far smaller than the largest kind.
// So a schedule holds each step in memory of its own size.
template <typename... Kinds>
std::variant<std::unique_ptr<Kinds>...> boxed(std::variant<Kinds...>);
using BoxedStep = decltype(boxed(Step{}));

// Null if the step is of another kind.
template <typename Kind>
const Kind* step_if(const BoxedStep& step) {
  const auto* box = std::get_if<std::unique_ptr<Kind>>(&step);
  return box ? box->get() : nullptr;
}

// An edge that only a CUDA graph gets. _schedule/graph_edges.py explains it.
FO_PART(Edge, (size_t, source)(size_t, target)(size_t, event));

// Its matrices are unbound: each holds an offset into its region.
struct Schedule {
  std::string name;
  std::vector<std::string> regions;
  std::vector<BoxedStep> steps;
  std::vector<Edge> graph_edges;
  // The caller's own matrices.
  std::vector<Matrix> inputs, outputs;
};

}  // namespace steps
}  // namespace fp8overlap
