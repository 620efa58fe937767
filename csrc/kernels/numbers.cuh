// Conversions between the element types, and the rule that turns a magnitude into a scale.
// _executor/cpu.py computes the same values.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <stdexcept>
#include <type_traits>

#include "host/matrix.h"

namespace fp8overlap {

template <Type kType>
using TypeTag = std::integral_constant<Type, kType>;

// Calls `action` with a tag of a 16- or 32-bit type.
template <typename Action>
__device__ __forceinline__ void with_wide_type(Type type, Action action) {
  if (type == Type::kBF16) {
    action(TypeTag<Type::kBF16>{});
  } else if (type == Type::kFP16) {
    action(TypeTag<Type::kFP16>{});
  } else {
    action(TypeTag<Type::kFP32>{});
  }
}

template <typename Action>
__device__ __forceinline__ void with_fp8_type(Type type, Action action) {
  if (type == Type::kE4M3) {
    action(TypeTag<Type::kE4M3>{});
  } else {
    action(TypeTag<Type::kE5M2>{});
  }
}

template <typename Action>
__device__ __forceinline__ void with_16_bit_type(Type type, Action action) {
  if (type == Type::kBF16) {
    action(TypeTag<Type::kBF16>{});
  } else {
    action(TypeTag<Type::kFP16>{});
  }
}

// The same for any floating-point type, on the host.
template <typename Action>
void with_type(Type type, Action action) {
  switch (type) {
    case Type::kE4M3:
      return action(TypeTag<Type::kE4M3>{});
    case Type::kE5M2:
      return action(TypeTag<Type::kE5M2>{});
    case Type::kBF16:
      return action(TypeTag<Type::kBF16>{});
    case Type::kFP16:
      return action(TypeTag<Type::kFP16>{});
    case Type::kFP32:
      return action(TypeTag<Type::kFP32>{});
    default:
      throw std::logic_error("a kernel for floating-point values was given integers");
  }
}

template <Type kType>
constexpr __nv_fp8_interpretation_t kFp8Format = kType == Type::kE4M3 ? __NV_E4M3 : __NV_E5M2;

// Two values, from the low bits of a word and into them. FP8 saturates.
template <Type kType>
__device__ __forceinline__ float2 unpack_pair(uint32_t bits) {
  if constexpr (kType == Type::kBF16) {
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000u)};
  } else if constexpr (kType == Type::kFP16) {
    return __half22float2(reinterpret_cast<const __half2&>(bits));
  } else {
    return __half22float2(__nv_cvt_fp8x2_to_halfraw2(bits & 0xffffu, kFp8Format<kType>));
  }
}

template <Type kType>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  if constexpr (kType == Type::kBF16) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else if constexpr (kType == Type::kFP16) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, kFp8Format<kType>);
  }
}

// Two adjacent values of a 16- or 32-bit type in memory.
template <Type kType>
__device__ __forceinline__ float2 load_pair(const char* at) {
  if constexpr (kType == Type::kFP32) {
    return *reinterpret_cast<const float2*>(at);
  } else {
    return unpack_pair<kType>(*reinterpret_cast<const uint32_t*>(at));
  }
}

template <Type kType>
__device__ __forceinline__ void store_pair(char* at, float low, float high) {
  if constexpr (kType == Type::kFP32) {
    *reinterpret_cast<float2*>(at) = {low, high};
  } else {
    *reinterpret_cast<uint32_t*>(at) = pack_pair<kType>(low, high);
  }
}

// Eight adjacent values as they lie in memory.
template <Type kType>
struct alignas(is_fp8(kType) ? 8 : 16) Octet {
  static constexpr int kWords = 2 * size_of(kType);
  uint32_t words[kWords];

  // Reads past L1, which knows nothing of what peers write. An FP32 row may end after four.
  __device__ __forceinline__ static Octet load(const char* at, bool whole = true) {
    if constexpr (is_fp8(kType)) {
      const uint2 a = __ldcg(reinterpret_cast<const uint2*>(at));
      return {a.x, a.y};
    } else {
      const uint4 a = __ldcg(reinterpret_cast<const uint4*>(at));
      if constexpr (kType == Type::kFP32) {
        const uint4 b = whole ? __ldcg(reinterpret_cast<const uint4*>(at) + 1) : uint4{};
        return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
      } else {
        return {a.x, a.y, a.z, a.w};
      }
    }
  }

  __device__ __forceinline__ void store(char* at, bool whole = true) const {
    if constexpr (is_fp8(kType)) {
      *reinterpret_cast<uint2*>(at) = {words[0], words[1]};
    } else {
      *reinterpret_cast<uint4*>(at) = {words[0], words[1], words[2], words[3]};
      if constexpr (kType == Type::kFP32) {
        if (whole) reinterpret_cast<uint4*>(at)[1] = {words[4], words[5], words[6], words[7]};
      }
    }
  }

  __device__ __forceinline__ float operator[](int index) const {
    if constexpr (kType == Type::kFP32) {
      return __uint_as_float(words[index]);
    } else {
      const uint32_t bits = is_fp8(kType) ? words[index / 4] >> (index & 2) * 8 : words[index / 2];
      const float2 pair = unpack_pair<kType>(bits);
      return index % 2 ? pair.y : pair.x;
    }
  }

  // Makes the compiler unpack the values again where they are next used. Keeping many unpacked
  // would cost the registers that let several blocks share an SM.
  __device__ __forceinline__ void forget_values() {
#pragma unroll
    for (uint32_t& word : words) asm volatile("" : "+r"(word));
  }

  // Sets the values at an even index and the next. Not for FP8.
  __device__ __forceinline__ void set_pair(int index, float low, float high) {
    if constexpr (kType == Type::kFP32) {
      words[index] = __float_as_uint(low), words[index + 1] = __float_as_uint(high);
    } else {
      words[index / 2] = pack_pair<kType>(low, high);
    }
  }

  // From `value(0)` to `value(7)`.
  template <typename Value>
  __device__ __forceinline__ static Octet from(Value value) {
    Octet octet;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kType == Type::kFP32) {
        octet.words[i] = __float_as_uint(value(i));
      } else if constexpr (is_fp8(kType)) {
        octet.words[i] = pack_pair<kType>(value(4 * i), value(4 * i + 1)) |
                         pack_pair<kType>(value(4 * i + 2), value(4 * i + 3)) << 16;
      } else {
        octet.words[i] = pack_pair<kType>(value(2 * i), value(2 * i + 1));
      }
    }
    return octet;
  }
};

// max(known, |value|), and NaN if either is. Magnitudes order as their bits do, NaN last.
__device__ __forceinline__ float larger(float known, float value) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(known), "f"(fabsf(value)));
  return result;
}

// The same on two pairs of 16-bit values at once. The result's signs mean nothing.
template <Type kType>
__device__ __forceinline__ uint32_t larger_pair(uint32_t known, uint32_t pair) {
  if constexpr (kType == Type::kBF16) {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(known) : "r"(pair));
  } else {
    asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(known) : "r"(pair));
  }
  return known;
}

template <Type kType>
__device__ __forceinline__ float largest_of_pair(uint32_t pair) {
  const float2 both = unpack_pair<kType>(pair);
  return larger(fabsf(both.x), both.y);
}

// The largest magnitude in some octets of a 16- or 32-bit type.
template <Type kType, int kCount>
__device__ __forceinline__ float largest_of(const Octet<kType> (&octets)[kCount]) {
  if constexpr (kType == Type::kFP32) {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 8 * kCount; ++i) largest = larger(largest, octets[i / 8][i % 8]);
    return largest;
  } else {
    uint32_t pair = 0;
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i)
      pair = larger_pair<kType>(pair, octets[i / 4].words[i % 4]);
    return largest_of_pair<kType>(pair);
  }
}

__device__ __forceinline__ float plus(float a, float b) { return a + b; }

// Combines the values of each group of `kLanes` adjacent lanes, for all of them.
template <int kLanes, typename Combine>
__device__ __forceinline__ float combine_lanes(float value, Combine combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance; distance /= 2) {
    value = combine(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}

template <int kLanes>
__device__ __forceinline__ float largest_of_lanes(float magnitude) {
  return combine_lanes<kLanes>(magnitude, larger);
}

constexpr float kLeastScale = 0x1p-126f;  // Its reciprocal is still finite.

// The largest finite value of an FP8 type.
FO_ANYWHERE constexpr float largest_value(Type type) {
  return type == Type::kE4M3 ? 448.f : 57344.f;
}

template <Type kType>
__device__ __forceinline__ float scale_for(float amax, bool power_of_two) {
  if (!isfinite(amax)) return __uint_as_float(0x7fffffffu);
  if (!power_of_two) return fmaxf(__fdiv_rn(amax, largest_value(kType)), kLeastScale);
  // The largest value is 1.75 times a power of two, so only a larger mantissa needs the next one.
  const int exponent = (__float_as_int(amax) + 0x1fffff >> 23) - (kType == Type::kE4M3 ? 8 : 15);
  return __int_as_float(max(exponent, 1) << 23);
}

struct Scale {
  float value, inverse;

  template <Type kType>
  __device__ __forceinline__ static Scale of(float amax, bool power_of_two) {
    const float value = scale_for<kType>(amax, power_of_two);
    if (!power_of_two) return {value, __frcp_rn(value)};
    return {value, isfinite(amax) ? __int_as_float(0x7f000000 - __float_as_int(value)) : value};
  }
};

// Adding 0 * value turns an infinity, which the conversion would saturate, into NaN.
__device__ __forceinline__ float scaled(float value, float inverse) {
  return fmaf(value, inverse, value * 0.f);
}

}  // namespace fp8overlap
