// The kernels that a Gemm step launches around cuBLASLt, or in its place.
#pragma once

#include <cuda_runtime_api.h>

#include "host/matrix.h"

namespace fp8overlap {

// Copies up to two operands' scales into dense grids. A grid of more rows than the source has
// repeats its scales; columns from `num_blocks` on are zero.
struct RestageParams {
  struct Job {
    Scales source;
    Matrix grid;
    int64_t num_blocks;
  };
  Job jobs[2];
  int num_jobs = 0;
};
void launch_restage(const RestageParams& params, cudaStream_t stream);

// An FP8 GEMM for any scaling and any GPU, for what cuBLASLt does not offer.
struct PortableGemmParams {
  Operand x, weight;
  const char* bias;
  Matrix out;
  int64_t first_row;
  bool accumulate;
};
void launch_portable_gemm(const PortableGemmParams& params, cudaStream_t stream);

void launch_pause(int us, cudaStream_t stream);

}  // namespace fp8overlap
