#include "host/alignment.h"

#include <cstdint>

#include "host/text.h"

namespace fp8overlap {
namespace {

constexpr std::string_view kLayers = ", or use the layers, which pad and copy for you.";

// Whether two row-major matrices share a byte. Slices of one tensor's columns do not.
bool overlap(const Matrix& a, const Matrix& b) {
  if (a.empty() || b.empty()) return false;
  if (a.data > b.data) return overlap(b, a);
  const int64_t distance = b.data - a.data;
  if (distance >= (a.rows - 1) * a.leading_bytes() + a.line_bytes()) return false;
  if (a.rows == 1 || (b.rows > 1 && a.leading_bytes() != b.leading_bytes())) return true;
  const int64_t start = distance % a.leading_bytes();
  return start < a.line_bytes() || start + b.line_bytes() > a.leading_bytes();
}

// `features` is what a user would call the matrix's contiguous dimension.
void check_matrix(std::string_view call, std::string_view name, std::string_view features,
                  const Matrix& matrix) {
  if (matrix.empty()) return;
  const int size = size_of(matrix.type), multiple = kMatrixAlignment / size;
  if (!matrix.column_major() && matrix.line_bytes() % kMatrixAlignment) {
    const int64_t count = matrix.line_bytes() / size;
    throw AlignmentError(text(call, ": ", name, " has ", count, " ", features, " (", count * size,
                              " bytes a row); the GEMM needs a multiple of 16 bytes. Pad ",
                              features, " to ", round_up(count, multiple), kLayers));
  }
  if (matrix.leading_bytes() % kMatrixAlignment) {
    throw AlignmentError(
        text(call, ": ", name, "'s leading dimension is ", matrix.leading_bytes(),
             " bytes; the GEMM needs a multiple of 16. Make it contiguous, pad its "
             "row stride to ",
             round_up(matrix.leading(), multiple), kLayers));
  }
  if (!is_aligned(matrix.data)) {
    throw AlignmentError(text(call, ": ", name, "'s pointer ", static_cast<void*>(matrix.data),
                              " is ", reinterpret_cast<uintptr_t>(matrix.data) % kMatrixAlignment,
                              " bytes past a multiple of 16, which the GEMM needs. Slice it at a "
                              "multiple of ",
                              multiple, " elements, clone() it", kLayers));
  }
  if (matrix.rows > INT32_MAX || matrix.cols > INT32_MAX) {
    throw std::invalid_argument(text(call, ": ", name, " is ", matrix.rows, " x ", matrix.cols,
                                     "; the GEMM takes at most ", INT32_MAX,
                                     " rows and columns. Split the call."));
  }
}

void check_workspace(std::string_view call, const void* workspace) {
  if (is_aligned(workspace, kWorkspaceAlignment)) return;
  throw AlignmentError(text(call, ": the workspace pointer ", workspace, " is ",
                            reinterpret_cast<uintptr_t>(workspace) % kWorkspaceAlignment,
                            " bytes past a multiple of 256, which cuBLASLt needs. fp8overlap cuts "
                            "the workspace itself, so please report this."));
}

}  // namespace

void check_schedule(const steps::Schedule& schedule, const Addresses& addresses) {
  const std::string& call = schedule.name;
  if (addresses.size() != schedule.regions.size()) {
    throw std::logic_error(
        text(call, ": ", addresses.size(), " addresses for ", schedule.regions.size(), " regions"));
  }
  const Binding bound(addresses);
  const auto check = [&](const Matrix& matrix, std::string_view features) {
    check_matrix(call, schedule.regions[matrix.region], features, bound(matrix));
  };
  for (const Matrix& input : schedule.inputs) check(input, "in_features");
  for (const Matrix& output : schedule.outputs) {
    check(output, "out_features");
    const auto check_apart = [&](const Matrix& other) {
      if (&other == &output || !overlap(bound(other), bound(output))) return;
      throw std::invalid_argument(text(call, ": ", schedule.regions[output.region], " overlaps ",
                                       schedule.regions[other.region],
                                       " in memory. Give each output memory of its own."));
    };
    for (const Matrix& other : schedule.inputs) check_apart(other);
    for (const Matrix& other : schedule.outputs) check_apart(other);
  }
  for (const auto& step : schedule.steps) {
    if (const auto* gemm = steps::step_if<steps::Gemm>(step)) {
      check(gemm->x.data, "in_features");
      check(gemm->product.weight.data, "in_features");
      check(gemm->product.out, "out_features");
      check_workspace(call, bound(gemm->workspace).data);
    } else if (const auto* split = steps::step_if<steps::SplitGemm>(step)) {
      check(split->x.data, "in_features");
      for (const steps::Product& product : split->products) {
        check(product.weight.data, "in_features");
        check(product.out, "out_features");
      }
    } else if (const auto* grouped = steps::step_if<steps::GroupedGemm>(step)) {
      check(grouped->x.data, "in_features");
      check(grouped->weight.operand.data, "in_features");
      check(grouped->out, "out_features");
    } else if (const auto* wgrad = steps::step_if<steps::GroupedWeightGrad>(step)) {
      check(wgrad->grad.operand.data, "tokens");
      check(wgrad->x.operand.data, "tokens");
      check(wgrad->out, "in_features");
    } else if (const auto* fused = steps::step_if<steps::FusedGemm>(step)) {
      for (const Operand& weight : fused->weights) check(weight.data, "in_features");
      for (const steps::Shard& shard : fused->shards) {
        check(shard.source.data, "in_features");
        // An FP8 destination's rows are padded to 16 bytes by the planner.
        if (shard.scales) continue;
        for (const auto& destination : shard.destinations) check(destination.first, "out_features");
      }
    }
  }
}

}  // namespace fp8overlap
