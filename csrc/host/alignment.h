// The one check that every GEMM passes, whole or chunk, on GPUs and on CPUs.
#pragma once

#include <stdexcept>
#include <string_view>

#include "host/binding.h"
#include "host/steps.h"

namespace fp8overlap {

constexpr int kMatrixAlignment = 16;
constexpr int kWorkspaceAlignment = 256;

struct AlignmentError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

inline bool is_aligned(const void* pointer, int bytes = kMatrixAlignment) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// `features` is what a user would call the matrix's contiguous dimension.
void check_matrix(std::string_view call, std::string_view name, std::string_view features,
                  const Matrix& matrix);
void check_workspace(std::string_view call, const void* workspace);

// Checks the caller's matrices and every GEMM of a schedule, and that no output overlaps an input.
void check_schedule(const steps::Schedule& schedule, const Addresses& addresses);

}  // namespace fp8overlap
