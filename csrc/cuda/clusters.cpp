#include "cuda/clusters.h"

#include <algorithm>
#include <atomic>
#include <map>

#include "cuda/runtime.h"

namespace fp8overlap {
namespace {

constexpr const char* kAction = "checking cuBLASLt under MPS";
// Tokens and N. cuBLASLt offers different clusters for each.
constexpr std::pair<int64_t, int64_t> kShapes[] = {{4096, 4096}, {1254, 2024}, {2000, 3000},
                                                   {480, 8192},  {8192, 520},  {1442, 1288},
                                                   {128, 16384}, {16384, 264}, {700, 2600}};
constexpr int64_t kK = 1024, kMaxRows = 16384, kMaxElements = 4096 * 4096;
constexpr int kTriesACluster = 4, kSampledRows = 32;

constexpr int kAlwaysSafe = 2, kLeastPlaces = 8;

std::atomic<uint64_t> broken_devices;

// In blocks. Shapes that are not listed count as the largest there is.
int cluster_size(const Algorithm& algorithm) {
  switch (algorithm.cluster()) {
    case CUBLASLT_CLUSTER_SHAPE_AUTO:
    case CUBLASLT_CLUSTER_SHAPE_1x1x1:
      return 1;
    case CUBLASLT_CLUSTER_SHAPE_2x1x1:
    case CUBLASLT_CLUSTER_SHAPE_1x2x1:
      return 2;
    case CUBLASLT_CLUSTER_SHAPE_4x1x1:
    case CUBLASLT_CLUSTER_SHAPE_2x2x1:
    case CUBLASLT_CLUSTER_SHAPE_1x4x1:
      return 4;
    case CUBLASLT_CLUSTER_SHAPE_8x1x1:
    case CUBLASLT_CLUSTER_SHAPE_4x2x1:
    case CUBLASLT_CLUSTER_SHAPE_2x4x1:
    case CUBLASLT_CLUSTER_SHAPE_1x8x1:
      return 8;
    default:
      return 16;
  }
}

Matrix bf16_matrix(int64_t rows, int64_t cols) {
  return {nullptr, rows, cols, cols, 1, Type::kBF16};
}

Owned<void*> allocate(int64_t num_bytes) {
  void* data;
  check(cudaMalloc(&data, num_bytes), kAction);
  return {data, cudaFree};
}

// Multiplies zeros into an output that is full of ones.
bool leaves_holes(Matmul& matmul, const Algorithm& algorithm, char* zeros, char* out,
                  cudaStream_t stream) {
  const int64_t rows = matmul.problem.out.rows, row_bytes = matmul.problem.out.line_bytes();
  check(cudaMemsetAsync(out, 0xff, rows * row_bytes, stream), kAction);
  matmul.run(kAction, algorithm, {zeros, zeros, out, nullptr, zeros, nullptr, nullptr}, stream);
  std::vector<char> samples(kSampledRows * row_bytes);
  check(cudaMemcpy2DAsync(samples.data(), row_bytes, out, rows / kSampledRows * row_bytes,
                          row_bytes, kSampledRows, cudaMemcpyDeviceToHost, stream),
        kAction);
  check(cudaStreamSynchronize(stream), kAction);
  return std::any_of(samples.begin(), samples.end(), [](char byte) { return byte != 0; });
}

}  // namespace

void check_clusters_under_mps(int device) {
  if (!current_device_info().under_mps) return;
  RelaxedCapture relaxed;
  const Owned<cudaStream_t> stream = new_stream();
  const Owned<void*> zeros = allocate(kMaxRows * kK * 2), out = allocate(kMaxElements * 2);
  check(cudaMemsetAsync(zeros.get(), 0, kMaxRows * kK * 2, stream.get()), kAction);
  std::map<uint32_t, int> tries;
  for (const auto& [tokens, n] : kShapes) {
    Matmul matmul({bf16_matrix(tokens, kK),
                   bf16_matrix(n, kK),
                   bf16_matrix(tokens, n),
                   Scaling::kNone,
                   Scaling::kNone,
                   0,
                   device,
                   false,
                   false,
                   false,
                   {}});
    for (const Algorithm& algorithm : matmul.candidates) {
      if (cluster_size(algorithm) <= kAlwaysSafe || tries[algorithm.cluster()]++ >= kTriesACluster)
        continue;
      if (leaves_holes(matmul, algorithm, static_cast<char*>(zeros.get()),
                       static_cast<char*>(out.get()), stream.get())) {
        broken_devices |= uint64_t{1} << device;
        return;
      }
    }
  }
}

bool has_broken_clusters(int device) { return broken_devices >> device & 1; }

int largest_cluster() {
  const DeviceInfo& device = current_device_info();
  return std::max(kAlwaysSafe,
                  has_broken_clusters(device.index) ? 0 : device.num_sms / kLeastPlaces);
}

bool has_safe_clusters(const Algorithm& algorithm) {
  return cluster_size(algorithm) <= largest_cluster();
}

}  // namespace fp8overlap
