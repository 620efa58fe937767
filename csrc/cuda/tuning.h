// Picks among cuBLASLt's candidates by timing them, once for each power of two of the token count.
// A choice never changes afterwards, so bits repeat within a process.
#pragma once

#include "cuda/matmul.h"

namespace fp8overlap {

class Tuning {
 public:
  Tuning(Matmul& matmul, bool tokens_inner);

  // The algorithm to use, or null if the candidates have yet to be timed.
  const Algorithm* choice() const;
  // Times the candidates. They write to `pointers.out`.
  void measure(const MatmulPointers& pointers, cudaStream_t stream) const;
  // Settles on cuBLASLt's favourite instead.
  void skip() const;

  static int64_t num_measured();

 private:
  void settle(const Algorithm& winner) const;

  Matmul& matmul_;
  std::vector<int64_t> bucket_;
};

}  // namespace fp8overlap
