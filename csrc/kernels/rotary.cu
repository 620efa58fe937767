// Per-head RMSNorms and rotary embeddings in one pass, and their gradients in another.
//
// A lane holds eight pairs of a head's features, so a rotation needs no other lane. A warp takes
// one token, keeps its cosines and sines in registers, and walks through its heads.
#include "cuda/context.h"
#include "kernels/launch.cuh"
#include "kernels/octets.cuh"

namespace fp8overlap {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps;
constexpr int kValues = 16;
// With fewer tokens than this, several warps share a token's heads.
constexpr int kManyTokens = 1024;

struct RotaryParams {
  steps::Heads parts[2];  // By blockIdx.y.
  Matrix cos, sin;
  int head_dim, lanes_a_head;
  float eps;
  bool pairs_neighbours, zero_centered;
};

using Values = float[kValues];

// Which of a head's features a lane has. In the regular form they are two aligned octets.
template <bool kRegular>
struct Features {
  int first_pair, rotated_pairs, head_dim;
  bool pairs_neighbours;

  __device__ __forceinline__ Features(const RotaryParams& params, int lane_of_head)
      : first_pair(8 * lane_of_head),
        rotated_pairs(params.cos.cols / 2),
        head_dim(params.head_dim),
        pairs_neighbours(params.pairs_neighbours) {}

  // Whether value i is paired with i ^ 8. Otherwise it is paired with i ^ 1.
  __device__ __forceinline__ bool is_split() const {
    return !kRegular || (!pairs_neighbours && first_pair < rotated_pairs);
  }
  __device__ __forceinline__ int pair(int i) const {
    return first_pair + (is_split() ? i % 8 : i / 2);
  }
  __device__ __forceinline__ bool is_second(int i) const { return is_split() ? i / 8 : i % 2; }
  __device__ __forceinline__ bool is_rotated(int i) const {
    return (kRegular ? first_pair : pair(i)) < rotated_pairs;
  }
  __device__ __forceinline__ int col(int i) const {
    return is_rotated(i) && !pairs_neighbours ? pair(i) + is_second(i) * rotated_pairs
                                              : 2 * pair(i) + is_second(i);
  }
  __device__ __forceinline__ float partner(const Values& values, int i) const {
    return is_split() ? values[i ^ 8] : values[i ^ 1];
  }
};

// A lane's part of one head, as it lies in memory. What is outside the matrix reads as zero.
template <Type kType, bool kRegular>
struct HeadPart {
  Octet<kType> octets[2] = {};

  template <typename Action>
  __device__ __forceinline__ static void for_each(const Matrix& matrix, int token, int head,
                                                  Features<kRegular> features, Action action) {
    const int start = head * features.head_dim;
#pragma unroll
    for (int i = 0; i < kValues; i += kRegular ? 8 : 1) {
      const int col = features.col(i);
      if (start >= matrix.cols || col >= features.head_dim) continue;
      action(i, kRegular ? vector_at<kType>(matrix, token, start + col)
                         : matrix.at<char>(token, start + col));
    }
  }

  __device__ __forceinline__ static HeadPart load(const Matrix& matrix, int token, int head,
                                                  Features<kRegular> features) {
    HeadPart part;
    for_each(matrix, token, head, features, [&](int i, const char* at) {
      if constexpr (kRegular) {
        part.octets[i / 8] = Octet<kType>::load(at);
      } else {
        constexpr int kPerWord = 4 / size_of(kType), kBits = 8 * size_of(kType);
        const uint32_t bits = *reinterpret_cast<const BitsOf<kType>*>(at);
        part.octets[i / 8].words[i % 8 / kPerWord] |= bits << (i % kPerWord * kBits);
      }
    });
    return part;
  }

  __device__ __forceinline__ static void store(const Values& values, const Matrix& matrix,
                                               int token, int head, Features<kRegular> features) {
    for_each(matrix, token, head, features, [&](int i, char* at) {
      if constexpr (kRegular) {
        Octet<kType>::from([&](int j) { return values[i + j]; }).store(at);
      } else {
        const auto rounded = Octet<kType>::from([&](int) { return values[i]; });
        *reinterpret_cast<BitsOf<kType>*>(at) = rounded.words[0];
      }
    });
  }

  __device__ __forceinline__ float operator[](int i) const { return octets[i / 8][i % 8]; }
};

// Reads the lane's entries of a row of any type. With `by_pair` it has one entry for each pair.
template <bool kRegular>
__device__ __forceinline__ void load_row(Values& values, const Matrix& matrix, int row,
                                         Features<kRegular> features, bool by_pair) {
  if constexpr (kRegular) {
    Floats low = load_bits(matrix, row, by_pair ? features.first_pair : features.col(0));
    Floats high = load_bits(matrix, row, features.col(8));
    low = widen(low, matrix.type), high = widen(high, matrix.type);
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      values[i] = by_pair ? low[i / 2] : i < 8 ? low[i % 8] : high[i % 8];
    }
  } else {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const int col = by_pair ? features.pair(i) : features.col(i);
      values[i] = Element(matrix, row, col).value(matrix.type);
    }
  }
}

// Multiplies a lane's values by one token's rotation, or in backward by its transpose.
template <bool kRegular, bool kBackward>
struct Rotation {
  Features<kRegular> features;
  Values cos, sin;

  __device__ __forceinline__ Rotation(const RotaryParams& params, int token,
                                      Features<kRegular> features)
      : features(features) {
    const int row = params.cos ? token % static_cast<int>(params.cos.rows) : 0;
    Values signed_sin;
    load_row(cos, params.cos, row, features, params.pairs_neighbours);
    load_row(signed_sin, params.sin, row, features, params.pairs_neighbours);
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if (!features.is_rotated(i)) cos[i] = 1, signed_sin[i] = 0;
      if (!features.is_second(i)) signed_sin[i] = -signed_sin[i];
    }
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      sin[i] = kBackward ? features.partner(signed_sin, i) : signed_sin[i];
    }
  }

  __device__ __forceinline__ void apply(Values& values) const {
    Values partners;
#pragma unroll
    for (int i = 0; i < kValues; ++i) partners[i] = features.partner(values, i);
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = values[i] * cos[i] + partners[i] * sin[i];
  }
};

// The mean of `term(i)` over a head's features.
template <typename Term>
__device__ __forceinline__ float mean_of_head(const RotaryParams& params, Term term) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kValues; ++i) sum += term(i);
  for (int distance = params.lanes_a_head / 2; distance; distance /= 2) {
    sum += __shfl_xor_sync(~0u, sum, distance);
  }
  return __fdividef(sum, params.head_dim);
}

// Adds up the block's sums for each feature, in a fixed order.
template <bool kRegular>
__device__ __forceinline__ void store_sums(const Values& sums, const RotaryParams& params,
                                           const Matrix& out) {
  __shared__ float shared[kValues][kThreads + 1];  // Padded against bank conflicts.
#pragma unroll
  for (int i = 0; i < kValues; ++i) shared[i][threadIdx.x] = sums[i];
  __syncthreads();
  for (int index = threadIdx.x; index < params.lanes_a_head * kValues; index += kThreads) {
    const int lane = index / kValues, i = index % kValues;
    float sum = 0;
    for (int from = lane; from < kThreads; from += params.lanes_a_head) sum += shared[i][from];
    const int col = Features<kRegular>(params, lane).col(i);
    if (col < params.head_dim) *out.at<float>(blockIdx.x, col) = sum;
  }
}

template <Type kType, bool kRegular, bool kBackward, bool kNorm>
__global__ void __launch_bounds__(kThreads, kBackward&& kNorm ? 3 : 4)
    rotate_heads(const __grid_constant__ RotaryParams params) {
  using Part = HeadPart<kType, kRegular>;
  wait_for_prerequisites();
  launch_dependents();
  const steps::Heads& part = params.parts[blockIdx.y];
  const int lane = threadIdx.x % 32, heads_a_warp = 32 / params.lanes_a_head;
  const int num_heads = static_cast<int>(part.out.cols) / params.head_dim;
  const int own_head = lane / params.lanes_a_head, head_step = heads_a_warp * gridDim.z;
  const Features<kRegular> features(params, lane % params.lanes_a_head);
  Values weight, weight_sums = {};
  if constexpr (kNorm) {
    load_row(weight, part.weight, 0, features, false);
    for (float& each : weight) each += params.zero_centered;
  }

  for (int token = blockIdx.x * kWarps + threadIdx.x / 32; token < part.out.rows;
       token += gridDim.x * kWarps) {
    // The next heads are on their way while these are computed.
    Part next_x, next_grad;
    const auto fetch = [&](int head) {
      if (kNorm || !kBackward) next_x = Part::load(part.x, token, head, features);
      if (kBackward) next_grad = Part::load(part.grad, token, head, features);
    };
    fetch(blockIdx.z * heads_a_warp + own_head);
    const Rotation<kRegular, kBackward> rotation(params, token, features);
    for (int first = blockIdx.z * heads_a_warp; first < num_heads; first += head_step) {
      const int head = first + own_head;
      const Part x = next_x, grad = next_grad;
      fetch(head + head_step);
      float rstd = 0;
      if constexpr (kNorm) {
        const float variance = mean_of_head(params, [&](int i) { return x[i] * x[i]; });
        if (head < num_heads) rstd = rsqrtf(variance + params.eps);
      }
      Values values;
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        values[i] = kBackward ? grad[i] : kNorm ? x[i] * rstd * weight[i] : x[i];
      }
      rotation.apply(values);
      if constexpr (kBackward && kNorm) {
#pragma unroll
        for (int i = 0; i < kValues; ++i) {
          weight_sums[i] += values[i] * (x[i] * rstd);
          values[i] *= weight[i];
        }
        const float along = mean_of_head(params, [&](int i) { return values[i] * (x[i] * rstd); });
#pragma unroll
        for (int i = 0; i < kValues; ++i) values[i] = (values[i] - x[i] * rstd * along) * rstd;
      }
      Part::store(values, part.out, token, head, features);
    }
  }
  if constexpr (kBackward && kNorm) store_sums<kRegular>(weight_sums, params, part.weight_sums);
}

template <Type kType, bool kRegular>
auto kernel_for(const steps::Heads& part) {
  if (part.grad) {
    return part.weight ? rotate_heads<kType, kRegular, true, true>
                       : rotate_heads<kType, kRegular, true, false>;
  }
  return part.weight ? rotate_heads<kType, kRegular, false, true>
                     : rotate_heads<kType, kRegular, false, false>;
}

}  // namespace

void steps::RotateHeads::queue(const Context& context) const {
  RotaryParams params{{}, cos, sin, head_dim, 1, eps, pairs_neighbours, zero_centered};
  while (params.lanes_a_head * kValues < head_dim) params.lanes_a_head *= 2;
  const Heads& first = parts.front();
  dim3 blocks(ceil_div(first.out.rows, kWarps), copy_list(parts, params.parts));
  if (first.weight_sums) {
    blocks.x = first.weight_sums.rows;
  } else if (first.out.rows < kManyTokens) {
    blocks.z = std::clamp<int64_t>(first.out.cols / head_dim * params.lanes_a_head / 32, 1, 64);
  }
  with_type(first.out.type, [&](auto type) {
    if constexpr (!is_fp8(type())) {
      bool is_regular = head_dim % kValues == 0 && cos.cols % kValues == 0;
      for (const Heads& part : parts) {
        for (const Matrix& matrix : {part.x, part.grad, part.out}) {
          is_regular &= !matrix || in_vectors<type()>(matrix, 0);
        }
      }
      launch(is_regular ? kernel_for<type(), true>(first) : kernel_for<type(), false>(first),
             "rotating the heads", {blocks, kThreads}, context.stream, params);
    }
  });
}

}  // namespace fp8overlap
