#include "cuda/gemm.h"

#include "cuda/clusters.h"
#include "cuda/context.h"
#include "cuda/runtime.h"
#include "cuda/tuning.h"
#include "host/alignment.h"
#include "host/text.h"
#include "kernels/gemm_helpers.h"

namespace fp8overlap {
namespace {

// cuBLASLt's block scales need row counts, and the runs of a 128x128 grid, in multiples of this.
constexpr int kScaleRun = 4;
// Before this cuBLAS a bias came out wrong for a single row.
constexpr size_t kSingleRowBiasFixed = 120804;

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

}  // namespace

GemmRunner::GemmRunner(std::string_view call, const steps::Gemm& step, int device,
                       const GemmPolicy& policy, bool capturing)
    : call_(call), step_(step) {
  find_matmul(device, policy);
  if (!matmul_) return;
  const Tuning tuning(*matmul_, step.tokens_inner);
  if (policy.autotune && capturing) tuning.skip();
  algorithm_ = policy.autotune ? tuning.choice() : &matmul_->candidates.front();
}

void GemmRunner::find_matmul(int device, const GemmPolicy& policy) {
  const Scales &x_scales = step_.x.scales, &weight_scales = step_.product.weight.scales;
  const bool fp8 = x_scales.scaling != Scaling::kNone;
  MatmulProblem problem{step_.x.data,
                        step_.product.weight.data,
                        step_.product.out,
                        x_scales.scaling,
                        weight_scales.scaling,
                        step_.workspace.cols,
                        device,
                        step_.fast_accum && fp8 && !x_scales.blockwise(),
                        false,
                        step_.accumulate,
                        policy.excluded};
  if (x_scales.blockwise()) {
    problem.x.rows = problem.out.rows = problem.x.rows / kScaleRun * kScaleRun;
  } else if (fp8 && x_scales.scaling != weight_scales.scaling) {
    // cuBLASLt needs row scales on both operands or on neither.
    problem.x_scaling = problem.weight_scaling = Scaling::kRow;
  }
  const bool offered =
      problem.x_scaling <= Scaling::kTensor || current_device_info().capability == 90;
  if (!offered || problem.x.rows == 0) return;

  // With FP32 output cuBLASLt would round the bias to bf16.
  problem.has_bias = step_.product.bias && problem.out.type != Type::kFP32 &&
                     (problem.x.rows > 1 || cublas().version >= kSingleRowBiasFixed);
  if (problem.has_bias) matmul_ = Matmul::cached(problem);
  if (!matmul_ || matmul_->candidates.empty()) {
    problem.has_bias = false;
    problem.accumulate |= static_cast<bool>(step_.product.bias);  // The output starts as the bias.
    matmul_ = Matmul::cached(problem);
  }
  if (!matmul_->candidates.empty()) return;
  matmul_.reset();
  if (fp8) return;
  if (has_broken_clusters(device)) {
    throw std::runtime_error(text(
        call_, ": with this process's ", current_device_info().num_sms, " SMs under MPS, cuBLASLt ",
        cublas().version, " has no algorithm that is known to be right for ", problem.describe(),
        ". Set CUDA_MPS_ACTIVE_THREAD_PERCENTAGE to 100, 50, 25 or 12."));
  }
  throw std::runtime_error(text(
      call_, ": cuBLASLt ", cublas().version, " offers no algorithm for ", problem.describe(), ". ",
      policy.excluded.empty() ? "Try another cuBLAS release." : "Exclude fewer algorithms."));
}

int64_t GemmRunner::trial_bytes() const {
  return matmul_ && !algorithm_ ? matmul_->problem.out.rows * matmul_->problem.out.leading_bytes()
                                : 0;
}

void GemmRunner::tune(const Addresses& addresses, cudaStream_t stream, char* trial) {
  if (!trial_bytes()) return;
  const Tuning tuning(*matmul_, step_.tokens_inner);
  if (!trial) {
    tuning.skip();
  } else if (!tuning.choice()) {
    MatmulPointers pointers = stage(Binding(addresses)(step_), stream);
    pointers.out = trial;
    tuning.measure(pointers, stream);
  }
  algorithm_ = tuning.choice();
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

void GemmRunner::run(const steps::Gemm& step, cudaStream_t stream) const {
  const Matrix out = step.product.out;
  const char* bias = step.product.bias.data;
  const int64_t rows = matmul_ ? matmul_->problem.out.rows : 0;
  if (matmul_) {
    if (bias && !matmul_->problem.has_bias) {
      steps::Reduce fill;
      fill.bias = step.product.bias;
      fill.out = out.take_rows(0, rows);
      if (step.accumulate) fill.parts = {{fill.out, {}}}, fill.waits.resize(1);
      fill.queue({stream, nullptr, nullptr, false});
    }
    // Another thread may have prepared this plan again and not yet tuned it.
    const Algorithm& algorithm = algorithm_ ? *algorithm_ : matmul_->candidates.front();
    matmul_->run(call_, algorithm, stage(step, stream), stream);
  }
  if (rows < out.rows) {
    launch_portable_gemm({step.x, step.product.weight, bias, out, rows, step_.accumulate}, stream);
  }
}

void steps::Gemm::queue(const Context& context) const {
  if (!context.gemm) throw std::logic_error("a GEMM was queued before it was prepared");
  context.gemm->run(*this, context.stream);
}

std::string GemmRunner::describe() const {
  if (!algorithm_) return "portable";
  const int64_t rest = step_.product.out.rows - matmul_->problem.out.rows;
  return algorithm_->describe() + (rest ? text(", and portable for ", rest, " rows") : "");
}

}  // namespace fp8overlap
