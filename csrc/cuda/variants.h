// The ways in which this library's Hopper kernels can run a Gemm step, and a model of their times.
#pragma once

#include <cuda_runtime_api.h>

#include <string>
#include <vector>

#include "host/steps.h"

namespace fp8overlap {

// The kernels' ids. They are printed and excluded like those of cuBLASLt, which are far lower.
constexpr int kPersistentId = 1000, kSplitKId = 1001;

struct Estimate {
  steps::Variant variant;
  double us;
};

// All that can run the step on the current device, the fastest first by the model.
std::vector<Estimate> variants_for(const steps::Gemm& step);
std::string describe(const steps::Variant& variant);
void launch_variant(const steps::Variant& variant, const steps::Gemm& step, cudaStream_t stream);

}  // namespace fp8overlap
