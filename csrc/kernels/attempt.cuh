// The start of a kernel that may be the completion of an attempt.
#pragma once

#include "kernels/flags.cuh"
#include "kernels/launch.cuh"

namespace fp8overlap {

// True in a completion to which its attempt has left nothing.
__device__ __forceinline__ bool is_needless(const Attempt& attempt) {
  if (!attempt.completes()) return false;
  launch_dependents();  // It waits for no flag, and mostly ends at once.
  wait_for_prerequisites();
  return !__ldcg(attempt.unfinished);
}

}  // namespace fp8overlap
