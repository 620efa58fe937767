// Norms and activations, value by value. _executor/formulas.py computes the same.
#pragma once

#include "host/steps.h"
#include "kernels/octets.cuh"

namespace fp8overlap {

// What a norm adds to its stored weights. An absent weight reads as zero.
__device__ __forceinline__ float weight_offset(const steps::Normalized& norm) {
  return norm.zero_centered || !norm.weight ? 1.f : 0.f;
}

// A row's statistics. An RMSNorm's mean is zero.
struct alignas(8) Moments {
  float mean, rstd;

  __device__ __forceinline__ float unit(float x) const { return (x - mean) * rstd; }
  __device__ __forceinline__ float output(float x, float weight, float bias) const {
    return fmaf(unit(x), weight, bias);
  }
};

// One instruction each, and right to about 22 bits.
__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ __forceinline__ float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

struct ValueAndSlope {
  float value, slope;
};

template <steps::Activation kActivation>
__device__ __forceinline__ ValueAndSlope activate(float x) {
  using steps::Activation;
  constexpr float kLog2E = 1.442695041f;
  if constexpr (kActivation == Activation::kSilu) {
    const float share = fast_reciprocal(1 + fast_exp2(-kLog2E * x)), value = x * share;
    return {value, fmaf(value, 1 - share, share)};
  } else if constexpr (kActivation == Activation::kGeluTanh) {
    // (1 + tanh(y)) / 2 is the sigmoid of 2y.
    constexpr float kLinear = 1.595769122f, kCubic = 0.044715f * kLinear;
    const float exponent = x * fmaf(x * x, -kLog2E * kCubic, -kLog2E * kLinear);
    const float share = fast_reciprocal(1 + fast_exp2(exponent)), value = x * share;
    return {value, fmaf(value * (1 - share), fmaf(x * x, 3 * kCubic, kLinear), share)};
  } else if constexpr (kActivation == Activation::kGelu) {
    // The normal distribution's tail, to 1e-7: formula 26.2.17 of Abramowitz and Stegun.
    const float density = 0.3989422804f * fast_exp2(-kLog2E / 2 * x * x);
    const float t = fast_reciprocal(fmaf(fabsf(x), 0.2316419f, 1.f));
    const float upper = fmaf(fmaf(1.330274429f, t, -1.821255978f), t, 1.781477937f);
    const float tail = density * t * fmaf(fmaf(upper, t, -0.356563782f), t, 0.319381530f);
    const float share = x < 0 ? tail : 1 - tail;
    return {x * share, fmaf(x, density, share)};
  } else {
    const float positive = x <= 0 ? 0.f : x;  // NaN stays.
    if constexpr (kActivation == Activation::kRelu) return {positive, x <= 0 ? 0.f : 1.f};
    return {positive * positive, 2 * positive};
  }
}

// Calls `action` with a tag of the activation.
template <typename Action>
__device__ __forceinline__ void with_activation(int activation, Action action) {
  using steps::Activation;
  switch (Activation(activation)) {
    case Activation::kSilu:
      return action(std::integral_constant<Activation, Activation::kSilu>{});
    case Activation::kGelu:
      return action(std::integral_constant<Activation, Activation::kGelu>{});
    case Activation::kGeluTanh:
      return action(std::integral_constant<Activation, Activation::kGeluTanh>{});
    case Activation::kRelu:
      return action(std::integral_constant<Activation, Activation::kRelu>{});
    default:
      return action(std::integral_constant<Activation, Activation::kRelu2>{});
  }
}

}  // namespace fp8overlap
