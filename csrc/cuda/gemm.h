// Runs a Gemm step: on cuBLASLt as far as it goes, with this library's kernels around it for
// scales in another layout, a bias that it cannot add, and rows that it cannot multiply.
#pragma once

#include "cuda/matmul.h"
#include "host/binding.h"
#include "host/steps.h"

namespace fp8overlap {

struct GemmPolicy {
  bool autotune;
  std::vector<int> excluded;
};

class GemmRunner {
 public:
  GemmRunner(std::string_view call, const steps::Gemm& step, int device, const GemmPolicy& policy,
             bool capturing);

  // The bytes of trial output that `tune` needs; 0 if the algorithm is chosen.
  int64_t trial_bytes() const;
  // Without memory for a trial, takes cuBLASLt's favourite.
  void tune(const Addresses& addresses, cudaStream_t stream, char* trial);
  // `step` is the constructor's, bound.
  void run(const steps::Gemm& step, cudaStream_t stream) const;
  std::string describe() const;

 private:
  void find_matmul(int device, const GemmPolicy& policy);
  MatmulPointers stage(const steps::Gemm& step, cudaStream_t stream) const;

  std::string_view call_;
  const steps::Gemm& step_;
  std::shared_ptr<Matmul> matmul_;  // Null if the portable kernel does all rows.
  const Algorithm* algorithm_ = nullptr;
};

}  // namespace fp8overlap
