// The one check that every GEMM passes, whole or chunk, on GPUs and on CPUs.
#pragma once

#include <stdexcept>

#include "host/binding.h"
#include "host/schedule.h"

namespace fp8overlap {

constexpr int kMatrixAlignment = 16;
constexpr int kWorkspaceAlignment = 256;

struct AlignmentError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

inline bool is_aligned(const void* pointer, int bytes = kMatrixAlignment) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// Checks the caller's matrices and every GEMM of a schedule, and that no output overlaps an input.
void check_schedule(const steps::Schedule& schedule, const Addresses& addresses);

}  // namespace fp8overlap
