// Launches kernels so that each may start while its predecessor in the stream drains.
#pragma once

#include <cuda_runtime.h>

#include "cuda/runtime.h"

namespace fp8overlap {

// Every kernel calls this before it touches global memory.
__device__ __forceinline__ void wait_for_prerequisites() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

// The next kernel's blocks then take SMs as they come free. A kernel that waits for a copy must
// not call this before that wait: copies within one GPU need SMs too.
__device__ __forceinline__ void launch_dependents() {
#if __CUDA_ARCH__ == 900  // Some of cuBLAS's Blackwell kernels read their scalars too early.
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

struct Grid {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
};

template <typename Params>
void launch(void (*kernel)(Params), const char* action, Grid grid, cudaStream_t stream,
            const Params& params) {
  constexpr int kDefaultSharedBytes = 48 << 10;
  if (grid.shared_bytes > kDefaultSharedBytes) {
    // Always the most there is: another thread may be launching the same kernel.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               current_device_info().shared_bytes),
          action);
  }
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid.blocks,
                                  dim3(grid.threads),
                                  static_cast<size_t>(grid.shared_bytes),
                                  stream,
                                  &early,
                                  current_device_info().capability >= 90};
  check(cudaLaunchKernelEx(&config, kernel, params), action);
}

}  // namespace fp8overlap
