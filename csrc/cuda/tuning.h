// Picks among a GEMM's candidates by timing them, once for each power of two of the token count.
// A choice never changes afterwards, so bits repeat within a process.
#pragma once

#include <functional>
#include <optional>

#include "cuda/matmul.h"

namespace fp8overlap {

class Tuning {
 public:
  // The candidates go by their configurations, the favourite first.
  Tuning(const MatmulProblem& problem, bool tokens_inner,
         std::vector<Algorithm::Config> candidates);

  // The index of the one to use, unless they have yet to be timed.
  std::optional<size_t> choice() const;
  // Times them. `run` queues the one with that index.
  void measure(const std::function<void(size_t)>& run, cudaStream_t stream) const;
  // Settles on the favourite instead.
  void skip() const { settle(0); }

  static int64_t num_measured();

 private:
  void settle(size_t winner) const;

  std::vector<Algorithm::Config> candidates_;
  std::vector<int64_t> bucket_;
  double flops_;
};

}  // namespace fp8overlap
