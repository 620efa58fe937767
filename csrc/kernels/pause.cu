// Keeps a stream busy while the host queues what is to be timed.
#include "kernels/gemm_helpers.h"
#include "kernels/launch.cuh"

namespace fp8overlap {
namespace {

constexpr int64_t kCyclesPerUs = 1800;

__global__ void pause(int64_t cycles) {
  wait_for_prerequisites();
  for (const int64_t start = clock64(); clock64() - start < cycles;) {
  }
}

}  // namespace

void launch_pause(int us, cudaStream_t stream) {
  launch(pause, "pausing before a timing", {1, 1}, stream, us * kCyclesPerUs);
}

}  // namespace fp8overlap
