// cuBLASLt is column-major, so its A is the weight, its B is x, and its D is the output as it lies.
#include "cuda/matmul.h"

#include <algorithm>
#include <list>
#include <map>

#include "cuda/clusters.h"
#include "cuda/runtime.h"
#include "host/alignment.h"
#include "host/text.h"

namespace fp8overlap {
namespace {

constexpr size_t kMaxCached = 1024;
constexpr size_t kNumCandidates = 8;
constexpr int kNumRequested = 16;  // Some may be excluded.

cudaDataType_t cuda_type(Type type) {
  constexpr cudaDataType_t kTypes[] = {CUDA_R_8F_E4M3, CUDA_R_8F_E5M2, CUDA_R_16BF, CUDA_R_16F,
                                       CUDA_R_32F};
  return kTypes[static_cast<int>(type)];
}

int32_t scale_mode(Scaling scaling) {
  if (scaling == Scaling::kRow) return CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
  return scaling == Scaling::k1x128 ? CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F
                                    : CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
}

Algorithm::Config config_of(const cublasLtMatmulAlgo_t& algo) {
  constexpr std::pair<cublasLtMatmulAlgoConfigAttributes_t, size_t> kAttributes[] = {
      {CUBLASLT_ALGO_CONFIG_ID, 4},
      {CUBLASLT_ALGO_CONFIG_TILE_ID, 4},
      {CUBLASLT_ALGO_CONFIG_STAGES_ID, 4},
      {CUBLASLT_ALGO_CONFIG_SPLITK_NUM, 4},
      {CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME, 4},
      {CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING, 4},
      {CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION, 4},
      {CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID, 2},
      {CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, 2}};
  Algorithm::Config config{};
  for (size_t i = 0; i < config.size(); ++i) {
    size_t written;
    check(cublas().cublasLtMatmulAlgoConfigGetAttribute(&algo, kAttributes[i].first, &config[i],
                                                        kAttributes[i].second, &written),
          "reading an algorithm");
  }
  return config;
}

// Algorithm 66 gives wrong results, says NVIDIA, if a split does not divide K and its parts,
// rounded down, are whole stages (until cuBLAS 13.8); and for leading dimensions of 2 GiB or more
// (until the toolkit 13.2).
bool is_known_bad(const Algorithm& algorithm, const MatmulProblem& problem) {
  if (algorithm.id() != 66 || cublas().version >= 130800) return false;
  const int32_t splits = algorithm.splits();
  const int64_t leading_bytes = std::max(
      {problem.x.leading_bytes(), problem.weight.leading_bytes(), problem.out.leading_bytes()});
  constexpr int kLeastStage = 16;  // Every stage's K is a multiple of it.
  const int64_t k = problem.x.cols;
  return (splits > 1 && k % splits && k / splits % kLeastStage == 0) || leading_bytes > INT32_MAX;
}

struct Cache {
  std::mutex mutex;
  std::list<std::shared_ptr<Matmul>> by_age;  // Newest first.
  std::map<std::vector<int64_t>, decltype(by_age)::iterator> by_key;
};

Cache& cache() {
  static Cache* instance = new Cache;  // Outlives cuBLASLt's own clean-up at exit.
  return *instance;
}

}  // namespace

std::vector<int64_t> MatmulProblem::key() const {
  std::vector<int64_t> key{static_cast<int64_t>(x_scaling),
                           static_cast<int64_t>(weight_scaling),
                           workspace_bytes,
                           device,
                           fast_accum,
                           has_bias,
                           accumulate};
  for (const Matrix& m : {x, weight, out}) {
    key.insert(key.end(),
               {m.rows, m.cols, m.row_stride, m.col_stride, static_cast<int64_t>(m.type)});
  }
  key.insert(key.end(), excluded.begin(), excluded.end());
  return key;
}

std::string MatmulProblem::describe() const {
  const auto name = [](const Matrix& matrix) {
    constexpr const char* kNames[] = {"e4m3", "e5m2", "bf16", "fp16", "fp32"};
    return text("[", matrix.rows, ", ", matrix.cols, "] ", kNames[static_cast<int>(matrix.type)]);
  };
  return text("x ", name(x), ", weight ", name(weight), ", out ", name(out));
}

std::string Algorithm::describe() const {
  return text("id ", id(), " tile ", config[1], " stages ", config[2], " splits ",
              static_cast<int32_t>(splits()), " cluster ", cluster());
}

Matmul::Matmul(MatmulProblem given)
    : problem(std::move(given)),
      handle_(cublas_handle(problem.device)),
      x_(layout_of(problem.x)),
      weight_(layout_of(problem.weight)),
      out_(layout_of(problem.out)),
      operation_(nullptr, cublas().cublasLtMatmulDescDestroy) {
  cublasLtMatmulDesc_t operation;
  check(cublas().cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F),
        "describing a GEMM");
  operation_.reset(operation);
  if (!describe_operation()) return;
  find_candidates();
  if (candidates.empty()) {  // For two SMs it offers kernels with small clusters, which run on all.
    check(set(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, int32_t{2}), "choosing an algorithm");
    find_candidates();
    check(set(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, int32_t{0}), "choosing an algorithm");
  }
}

Matmul::Owned<cublasLtMatrixLayout_t> Matmul::layout_of(const Matrix& matrix) {
  const bool as_is = matrix.column_major();
  cublasLtMatrixLayout_t layout;
  check(cublas().cublasLtMatrixLayoutCreate(&layout, cuda_type(matrix.type),
                                            as_is ? matrix.rows : matrix.cols,
                                            as_is ? matrix.cols : matrix.rows, matrix.leading()),
        "describing a matrix");
  return {layout, cublas().cublasLtMatrixLayoutDestroy};
}

template <typename T>
cublasStatus_t Matmul::set(cublasLtMatmulDescAttributes_t attribute, T value) {
  return cublas().cublasLtMatmulDescSetAttribute(operation_.get(), attribute, &value,
                                                 sizeof(value));
}

// False if this cuBLASLt does not know one of the options.
bool Matmul::describe_operation() {
  bool known = true;
  const auto require = [&](auto attribute, auto value) { known &= !set(attribute, value); };
  require(CUBLASLT_MATMUL_DESC_TRANSA, problem.weight.column_major() ? CUBLAS_OP_N : CUBLAS_OP_T);
  require(CUBLASLT_MATMUL_DESC_TRANSB, problem.x.column_major() ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (problem.fast_accum) require(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
  if (problem.x_scaling > Scaling::kTensor) {
    require(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, scale_mode(problem.weight_scaling));
    require(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, scale_mode(problem.x_scaling));
  }
  if (problem.has_bias) {
    require(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    require(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, cuda_type(problem.out.type));
  }
  return known;
}

void Matmul::set_pointers(const MatmulPointers& pointers) {
  if (problem.x_scaling != Scaling::kNone) {
    check(set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, pointers.weight_scales), "setting scales");
    check(set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, pointers.x_scales), "setting scales");
  }
  if (problem.has_bias)
    check(set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, pointers.bias), "setting a bias");
}

void Matmul::find_candidates() {
  // The heuristics infer alignment from these pointers. Promise no more than the check enforces.
  char* least = reinterpret_cast<char*>(kMatrixAlignment);
  const auto* scales = reinterpret_cast<const float*>(least);
  set_pointers({nullptr, nullptr, nullptr, least, nullptr, scales, scales});

  cublasLtMatmulPreference_t raw;
  check(cublas().cublasLtMatmulPreferenceCreate(&raw), "choosing an algorithm");
  const Owned<cublasLtMatmulPreference_t> preference(raw, cublas().cublasLtMatmulPreferenceDestroy);
  const auto prefer = [raw](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check(cublas().cublasLtMatmulPreferenceSetAttribute(raw, attribute, &value, sizeof(value)),
          "choosing an algorithm");
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, static_cast<uint64_t>(problem.workspace_bytes));
  // Otherwise a split K may keep its partial sums in the output's type.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  for (auto attribute :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    prefer(attribute, uint32_t{kMatrixAlignment});
  }

  cublasLtMatmulHeuristicResult_t results[kNumRequested];
  int count = 0;
  RelaxedCapture relaxed;
  const cublasStatus_t status = cublas().cublasLtMatmulAlgoGetHeuristic(
      handle_, operation_.get(), weight_.get(), x_.get(), out_.get(), out_.get(), raw,
      kNumRequested, results, &count);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE) return;
  check(status, text("choosing an algorithm for ", problem.describe()));
  for (int i = 0; i < count && candidates.size() < kNumCandidates; ++i) {
    if (results[i].state != CUBLAS_STATUS_SUCCESS) continue;
    const Algorithm algorithm{results[i].algo, config_of(results[i].algo)};
    const auto& excluded = problem.excluded;
    if (std::count(excluded.begin(), excluded.end(), algorithm.id())) continue;
    if (!has_safe_clusters(algorithm)) continue;
    if (!is_known_bad(algorithm, problem)) candidates.push_back(algorithm);
  }
}

std::shared_ptr<Matmul> Matmul::cached(const MatmulProblem& problem) {
  auto& [mutex, by_age, by_key] = cache();
  const std::lock_guard lock(mutex);
  if (const auto found = by_key.find(problem.key()); found != by_key.end()) {
    by_age.splice(by_age.begin(), by_age, found->second);
    return by_age.front();
  }
  by_age.push_front(std::make_shared<Matmul>(problem));
  by_key[problem.key()] = by_age.begin();
  if (by_age.size() > kMaxCached) {
    by_key.erase(by_age.back()->problem.key());
    by_age.pop_back();
  }
  return by_age.front();
}

size_t Matmul::num_cached() {
  const std::lock_guard lock(cache().mutex);
  return cache().by_age.size();
}

void Matmul::run(std::string_view call, const Algorithm& algorithm, const MatmulPointers& pointers,
                 cudaStream_t stream) {
  const std::lock_guard lock(mutex_);
  set_pointers(pointers);
  const float alpha = 1, beta = problem.accumulate;
  const cublasStatus_t status = cublas().cublasLtMatmul(
      handle_, operation_.get(), &alpha, pointers.weight, weight_.get(), pointers.x, x_.get(),
      &beta, pointers.out, out_.get(), pointers.out, out_.get(), &algorithm.algo,
      pointers.workspace, problem.workspace_bytes, stream);
  if (status != CUBLAS_STATUS_SUCCESS) {
    check(status,
          text("running ", call, " on ", problem.describe(), " with ", algorithm.describe()));
  }
}

}  // namespace fp8overlap
