// One cuBLASLt problem with its descriptors and candidate algorithms, and a bounded cache of them.
#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <tuple>
#include <vector>

#include "cuda/cublas.h"
#include "host/matrix.h"

namespace fp8overlap {

// out = x @ weight.T. The matrices have shapes but no addresses.
struct MatmulProblem {
  Matrix x, weight, out;
  Scaling x_scaling, weight_scaling;
  int64_t workspace_bytes;
  int device;
  bool fast_accum, has_bias, accumulate;
  std::vector<int> excluded;

  std::vector<int64_t> key() const;
  std::string describe() const;
};

struct Algorithm {
  // Id, tile, stages, split of K, reduction, swizzle, custom option, inner shape and cluster.
  using Config = std::array<uint32_t, 9>;
  cublasLtMatmulAlgo_t algo;
  Config config;

  int id() const { return config[0]; }
  int64_t splits() const { return config[3]; }
  uint32_t cluster() const { return config[8]; }
  std::string describe() const;
};

struct MatmulPointers {
  char *x, *weight, *out, *bias, *workspace;
  const float *x_scales, *weight_scales;
};

class Matmul {
 public:
  explicit Matmul(MatmulProblem problem);

  static std::shared_ptr<Matmul> cached(const MatmulProblem& problem);
  static size_t num_cached();

  void run(std::string_view call, const Algorithm& algorithm, const MatmulPointers& pointers,
           cudaStream_t stream);

  const MatmulProblem problem;
  // cuBLASLt's favourite first. There may be none.
  std::vector<Algorithm> candidates;

 private:
  template <typename T>
  using Owned = std::unique_ptr<std::remove_pointer_t<T>, cublasStatus_t (*)(T)>;

  static Owned<cublasLtMatrixLayout_t> layout_of(const Matrix& matrix);
  template <typename T>
  cublasStatus_t set(cublasLtMatmulDescAttributes_t attribute, T value);
  bool describe_operation();
  void set_pointers(const MatmulPointers& pointers);
  void find_candidates();

  cublasLtHandle_t handle_;
  Owned<cublasLtMatrixLayout_t> x_, weight_, out_;
  Owned<cublasLtMatmulDesc_t> operation_;
  std::mutex mutex_;  // The operation's descriptor holds each call's pointers.
};

}  // namespace fp8overlap
