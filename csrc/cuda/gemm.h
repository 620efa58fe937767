// Runs a Gemm step on the fastest of its candidates: cuBLASLt's algorithms, and on Hopper this
// library's own kernels. Small kernels around cuBLASLt see to scales in another layout and to a
// bias that it cannot add. The portable kernel multiplies what no candidate can.
#pragma once

#include <optional>

#include "cuda/matmul.h"
#include "cuda/tuning.h"
#include "host/binding.h"
#include "host/steps.h"

namespace fp8overlap {

struct GemmPolicy {
  bool autotune;
  std::vector<int> excluded;
  bool hopper_kernels;  // Whether those of kernels/sm90 may run.
  bool cublas_scales;   // Whether cuBLASLt has row and block scales.
};

class GemmRunner {
 public:
  GemmRunner(std::string_view call, const steps::Gemm& step, int device, const GemmPolicy& policy,
             bool capturing);

  // The bytes of trial output that `tune` needs; 0 if the algorithm is chosen.
  int64_t trial_bytes() const;
  // Without memory for a trial, takes the favourite.
  void tune(const Addresses& addresses, cudaStream_t stream, char* trial);
  // `step` is the constructor's, bound.
  void run(const steps::Gemm& step, cudaStream_t stream) const;
  std::string describe() const;

 private:
  using Candidate = std::variant<const Algorithm*, steps::Variant>;

  MatmulProblem problem() const;
  Tuning tuning() const;
  void find_variants();
  void find_algorithms();
  void run(const Candidate& candidate, const steps::Gemm& step, cudaStream_t stream) const;
  MatmulPointers stage(const steps::Gemm& step, cudaStream_t stream) const;

  std::string_view call_;
  const steps::Gemm& step_;
  int device_;
  GemmPolicy policy_;
  std::shared_ptr<Matmul> matmul_;     // Null if cuBLASLt has no candidate.
  std::vector<Candidate> candidates_;  // The favourite first.
  std::optional<size_t> choice_;
};

}  // namespace fp8overlap
