// Launches kernels with programmatic dependent launch: each may start while its predecessor in the
// stream drains.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <vector>

#include "cuda/runtime.h"

namespace fp8overlap {

// Waits for the previous kernel. Every kernel calls this before it touches that one's data.
__device__ __forceinline__ void wait_for_prerequisites() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

// Lets the next kernel's blocks take SMs as they come free. They hold them until this kernel ends,
// so it must not call this while anything that it waits for may still need an SM.
__device__ __forceinline__ void launch_dependents() {
#if __CUDA_ARCH__ == 900  // Some of cuBLAS's Blackwell kernels read their scalars too early.
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// Copies a step's list into a kernel's parameters, and returns its length.
template <typename T, size_t kCapacity>
int copy_list(const std::vector<T>& list, T (&target)[kCapacity]) {
  if (list.size() > kCapacity) throw std::logic_error("a step's list is too long for its kernel");
  std::copy(list.begin(), list.end(), target);
  return list.size();
}

// Calls `action(first, count)` on runs of up to kCapacity jobs that are `alike`, one a launch.
template <size_t kCapacity, typename Job, typename Alike, typename Action>
void in_batches(const std::vector<Job>& jobs, Alike alike, Action action) {
  for (size_t start = 0, end = 0; start < jobs.size(); start = end) {
    while (end < std::min(jobs.size(), start + kCapacity) && alike(jobs[start], jobs[end])) ++end;
    action(&jobs[start], end - start);
  }
}

template <typename Params>
void launch(void (*kernel)(Params), const char* action, Grid grid, cudaStream_t stream,
            const Params& params) {
  launch_kernel(reinterpret_cast<const void*>(kernel), action, grid, stream, &params);
}

}  // namespace fp8overlap
