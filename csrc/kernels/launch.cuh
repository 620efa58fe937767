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

struct Grid {
  dim3 blocks;
  dim3 threads;
  int shared_bytes = 0;
  int cluster_blocks = 1;  // More need Hopper or a later GPU.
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
  cudaLaunchAttribute attributes[2] = {};
  auto& [early, cluster] = attributes;
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  const unsigned num_attributes =
      grid.cluster_blocks > 1 ? 2 : current_device_info().capability >= 90;
  const cudaLaunchConfig_t config{grid.blocks, grid.threads, static_cast<size_t>(grid.shared_bytes),
                                  stream,      attributes,   num_attributes};
  check(cudaLaunchKernelEx(&config, kernel, params), action);
}

}  // namespace fp8overlap
