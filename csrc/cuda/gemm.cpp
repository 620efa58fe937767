#include "cuda/gemm.h"

#include <algorithm>

#include "cuda/clusters.h"
#include "cuda/context.h"
#include "cuda/runtime.h"
#include "cuda/variants.h"
#include "host/alignment.h"
#include "host/text.h"
#include "kernels/gemm_helpers.h"

namespace fp8overlap {
namespace {

// cuBLASLt's block scales need row counts, and the runs of a 128x128 grid, in multiples of this.
constexpr int kScaleRun = 4;
// Before this cuBLAS a bias came out wrong for a single row.
constexpr size_t kSingleRowBiasFixed = 120804;
// How many of this library's variants are timed, and how much slower than their best the model may
// think them.
constexpr size_t kNumVariants = 5;
constexpr double kVariantSpread = 1.4;
// With tensor scales and more tokens than this, cuBLASLt's favourite is the better guess.
constexpr int kFewTokens = 64;

// The grid of scales that cuBLASLt reads for a matrix.
Matrix grid_for(Scaling scaling, const Matrix& matrix) {
  const int64_t blocks = ceil_div(matrix.cols, kBlock), run = round_up(blocks, kScaleRun);
  switch (scaling) {
    case Scaling::kTensor:
      return {nullptr, 1, 1, 1, 1};
    case Scaling::kRow:
      return {nullptr, matrix.rows, 1, 1, 1};
    case Scaling::k1x128:
      return {nullptr, matrix.rows, blocks, 1, matrix.rows};
    default:
      return {nullptr, ceil_div(matrix.rows, kBlock), run, run, 1};
  }
}

bool lies_as(const Scales& scales, Scaling scaling, const Matrix& grid, int64_t num_blocks) {
  return scales.scaling == scaling && is_aligned(scales.data) && grid.cols == num_blocks &&
         (grid.rows == 1 || scales.row_stride == grid.row_stride) &&
         (grid.cols == 1 || scales.col_stride == grid.col_stride);
}

void run_portable(const steps::Gemm& step, int64_t first_row, cudaStream_t stream) {
  const auto& [weight, bias, out] = step.product;
  launch_portable_gemm({step.x, weight, bias.data, out, first_row, step.accumulate}, stream);
}

}  // namespace

GemmRunner::GemmRunner(std::string_view call, const steps::Gemm& step, int device,
                       const GemmPolicy& policy, bool capturing)
    : call_(call), step_(step), device_(device), policy_(policy) {
  if (!policy.hopper_kernels)
    policy_.excluded.insert(policy_.excluded.end(), {kPersistentId, kSplitKId});
  if (step.variant.id) {
    candidates_ = {step.variant};
  } else {
    find_variants();
    find_algorithms();
  }
  if (candidates_.empty()) return;
  if (policy.autotune && capturing) tuning().skip();
  choice_ = policy.autotune ? tuning().choice() : 0;
}

MatmulProblem GemmRunner::problem() const {
  const Scales &x = step_.x.scales, &weight = step_.product.weight.scales;
  return {step_.x.data,
          step_.product.weight.data,
          step_.product.out,
          x.scaling,
          weight.scaling,
          step_.workspace.cols,
          device_,
          step_.fast_accum && x.scaling != Scaling::kNone && !x.blockwise(),
          static_cast<bool>(step_.product.bias),
          step_.accumulate,
          policy_.excluded};
}

Tuning GemmRunner::tuning() const {
  std::vector<Algorithm::Config> configs;
  for (const Candidate& candidate : candidates_) {
    if (const auto* own = std::get_if<steps::Variant>(&candidate)) {
      const auto [id, tokens, n, splits] = *own;
      configs.push_back({uint32_t(id), uint32_t(tokens), uint32_t(n), uint32_t(splits)});
    } else {
      configs.push_back(std::get<const Algorithm*>(candidate)->config);
    }
  }
  return {problem(), step_.tokens_inner, std::move(configs)};
}

void GemmRunner::find_variants() {
  if (step_.x.scales.scaling == Scaling::kNone) return;
  double least_us = INFINITY;
  for (const auto& [variant, us] : variants_for(step_)) {
    if (std::count(policy_.excluded.begin(), policy_.excluded.end(), variant.id)) continue;
    least_us = std::min(least_us, us);
    if (candidates_.size() == kNumVariants || us > least_us * kVariantSpread) return;
    candidates_.push_back(variant);
  }
}

void GemmRunner::find_algorithms() {
  MatmulProblem problem = this->problem();
  const bool fp8 = problem.x_scaling != Scaling::kNone;
  if (step_.x.scales.blockwise()) {
    // The portable kernel would have to take the last rows, which is slower than any variant.
    if (problem.x.rows % kScaleRun && !candidates_.empty()) return;
    problem.x.rows = problem.out.rows = problem.x.rows / kScaleRun * kScaleRun;
  } else if (fp8 && problem.x_scaling != problem.weight_scaling) {
    // cuBLASLt needs row scales on both operands or on neither.
    problem.x_scaling = problem.weight_scaling = Scaling::kRow;
  }
  const bool offered = problem.x_scaling <= Scaling::kTensor || policy_.cublas_scales;
  if (!offered || problem.x.rows == 0) return;

  // With FP32 output cuBLASLt would round the bias to bf16.
  problem.has_bias &= problem.out.type != Type::kFP32 &&
                      (problem.x.rows > 1 || cublas().version >= kSingleRowBiasFixed);
  if (problem.has_bias) matmul_ = Matmul::cached(problem);
  if (!matmul_ || matmul_->candidates.empty()) {
    problem.has_bias = false;
    problem.accumulate |= static_cast<bool>(step_.product.bias);  // The output starts as the bias.
    matmul_ = Matmul::cached(problem);
  }
  const bool leads = problem.x_scaling == Scaling::kTensor && problem.x.rows > kFewTokens;
  auto place = leads ? candidates_.begin() : candidates_.end();
  for (const Algorithm& algorithm : matmul_->candidates)
    place = candidates_.insert(place, &algorithm) + 1;
  if (!matmul_->candidates.empty()) return;
  matmul_.reset();
  if (fp8) return;
  const bool excludes_algorithms = std::any_of(policy_.excluded.begin(), policy_.excluded.end(),
                                               [](int id) { return id < kPersistentId; });
  if (has_broken_clusters(device_)) {
    throw std::runtime_error(text(
        call_, ": with this process's ", current_device_info().num_sms, " SMs under MPS, cuBLASLt ",
        cublas().version, " has no algorithm that is known to be right for ", problem.describe(),
        ". Set CUDA_MPS_ACTIVE_THREAD_PERCENTAGE to 100, 50, 25 or 12."));
  }
  throw std::runtime_error(text(
      call_, ": cuBLASLt ", cublas().version, " offers no algorithm for ", problem.describe(), ". ",
      !excludes_algorithms ? "Try another cuBLAS release." : "Exclude fewer algorithms."));
}

int64_t GemmRunner::trial_bytes() const {
  const Matrix& out = step_.product.out;
  return candidates_.empty() || choice_ ? 0 : out.rows * out.leading_bytes();
}

void GemmRunner::tune(const Addresses& addresses, cudaStream_t stream, char* trial) {
  if (!trial_bytes()) return;
  const Tuning tuning = this->tuning();
  if (!trial) {
    tuning.skip();
  } else if (!tuning.choice()) {
    steps::Gemm step = Binding(addresses)(step_);
    step.product.out.data = trial;
    tuning.measure([&](size_t index) { run(candidates_[index], step, stream); }, stream);
  }
  choice_ = tuning.choice();
}

// Collects the pointers, and queues the copy of those scales that cuBLASLt cannot read in place.
MatmulPointers GemmRunner::stage(const steps::Gemm& step, cudaStream_t stream) const {
  const MatmulProblem& problem = matmul_->problem;
  const Operand &x = step.x, &weight = step.product.weight;
  RestageParams restage;
  char* room = step.staging.data;
  const auto readable = [&](const Scales& scales, Scaling scaling, const Matrix& matrix) {
    if (scaling == Scaling::kNone) return scales.data;
    Matrix grid = grid_for(scaling, matrix);
    const int64_t num_blocks = scales.blockwise() ? ceil_div(matrix.cols, kBlock) : 1;
    if (lies_as(scales, scaling, grid, num_blocks)) return scales.data;
    grid.data = room;
    room += round_up(grid.rows * grid.cols * sizeof(float), kWorkspaceAlignment);
    restage.jobs[restage.num_jobs++] = {scales, grid, num_blocks};
    return grid.at<float>(0);
  };
  const MatmulPointers pointers{x.data.data,
                                weight.data.data,
                                step.product.out.data,
                                step.product.bias.data,
                                step.workspace.data,
                                readable(x.scales, problem.x_scaling, problem.x),
                                readable(weight.scales, problem.weight_scaling, problem.weight)};
  launch_restage(restage, stream);
  return pointers;
}

void GemmRunner::run(const Candidate& candidate, const steps::Gemm& step,
                     cudaStream_t stream) const {
  if (const auto* variant = std::get_if<steps::Variant>(&candidate)) {
    return launch_variant(*variant, step, stream);
  }
  const int64_t rows = matmul_->problem.out.rows;
  if (step.product.bias && !matmul_->problem.has_bias) {
    steps::Reduce fill;
    fill.bias = step.product.bias;
    fill.out = step.product.out.take_rows(0, rows);
    if (step.accumulate) fill.parts = {{fill.out, {}}}, fill.waits.resize(1);
    fill.queue({stream, nullptr, nullptr, false});
  }
  matmul_->run(call_, *std::get<const Algorithm*>(candidate), stage(step, stream), stream);
  if (rows < step.product.out.rows) run_portable(step, rows, stream);
}

void GemmRunner::run(const steps::Gemm& step, cudaStream_t stream) const {
  if (candidates_.empty()) return run_portable(step, 0, stream);
  // Another thread may have prepared this plan again and not yet tuned it.
  run(candidates_[choice_.value_or(0)], step, stream);
}

void steps::Gemm::queue(const Context& context) const {
  if (!context.gemm) throw std::logic_error("a GEMM was queued before it was prepared");
  context.gemm->run(*this, context.stream);
}

std::string GemmRunner::describe() const {
  if (candidates_.empty()) return "portable";
  const Candidate& chosen = candidates_[choice_.value_or(0)];
  if (const auto* variant = std::get_if<steps::Variant>(&chosen)) {
    return fp8overlap::describe(*variant);
  }
  const int64_t rest = step_.product.out.rows - matmul_->problem.out.rows;
  return std::get<const Algorithm*>(chosen)->describe() +
         (rest ? text(", and portable for ", rest, " rows") : "");
}

}  // namespace fp8overlap
