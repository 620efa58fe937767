// An FP8 GEMM on mma.sync, for every scaling and every GPU from Ada on. It is made for few tokens,
// where reading the weight takes the time, and is right for any number. Its grouped form also takes
// 16-bit operands, whose columns it counts in bytes.
//
// A block computes 32 features of 32 tokens from operands that it reads straight from global
// memory. Its warps take the scale blocks of K in turn, and their sums are added in a fixed order.
// The weight is the instruction's operand of 16 rows, so tokens come in groups of only 8.
#include <algorithm>

#include "kernels/gemm_helpers.h"
#include "kernels/groups.cuh"
#include "kernels/launch.cuh"
#include "kernels/numbers.cuh"

namespace fp8overlap {
namespace {

constexpr int kSide = 32;
constexpr int kGroups = kSide / 8;
// Columns that a warp holds at once. Hopper widens FP8 for mma.sync, so a whole scale block spills.
constexpr int kStretch = kBlock / 2;
constexpr int kMaxWarps = 16;
constexpr int kPitch = kSide + 4;  // Of a token's partial sums, against bank conflicts.

#define FO_MMA(k, types)                                                     \
  asm("mma.sync.aligned.m16n8" k ".row.col.f32." types                       \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(x.x), "r"(x.y))

// `upper` and `lower` are two groups of the weight's rows.
template <Type kX, Type kWeight>
__device__ __forceinline__ void mma(float (&d)[4], uint2 upper, uint2 lower, uint2 x) {
  if constexpr (kX == Type::kBF16) {
    FO_MMA("k16", "bf16.bf16");
  } else if constexpr (kX == Type::kFP16) {
    FO_MMA("k16", "f16.f16");
  } else if constexpr (kX == Type::kE5M2) {
    FO_MMA("k32", "e4m3.e5m2");
  } else if constexpr (kWeight == Type::kE5M2) {
    FO_MMA("k32", "e5m2.e4m3");
  } else {
    FO_MMA("k32", "e4m3.e4m3");
  }
}
#undef FO_MMA

// An operand, and the bytes from each of its scale blocks to the next: 128, or a whole panel.
struct Factor : Operand {
  int64_t block_bytes;
};

// One GEMM: the dense one, or a group's.
struct Product {
  Factor x, weight;
  const char* bias;
  Matrix out;
  bool accumulate;
};

// A lane's quarter of one stretch of a row. A sum may take its terms in any order, so it does not
// matter which columns those are, as long as both operands use the same. It reads past L1, which
// knows nothing of what peers write.
__device__ __forceinline__ uint4 load(const Factor& factor, uint32_t row, uint32_t stretch) {
  const Matrix& matrix = factor.data;
  const uint32_t col = stretch * kStretch + threadIdx.x % 4 * 16;
  const bool inside =
      row < static_cast<uint32_t>(matrix.rows) && col < static_cast<uint32_t>(matrix.cols);
  const char* at =
      matrix.data + row * matrix.row_stride + stretch / 2 * factor.block_bytes + col % kBlock;
  return inside ? __ldcg(reinterpret_cast<const uint4*>(at)) : uint4{};
}

__device__ __forceinline__ float scale_of(const Operand& operand, uint32_t row, uint32_t block) {
  if (operand.scales.scaling == Scaling::kNone) return 1.f;
  return row < operand.data.rows ? __ldcg(operand.scales.at(row, block)) : 0.f;
}

// L2 is coherent, so this may come before the previous kernel has ended.
__device__ __forceinline__ void prefetch(const Factor& factor, uint32_t row, uint32_t block) {
  const Matrix& matrix = factor.data;
  if (row >= matrix.rows || block * kBlock >= matrix.cols) return;
  const char* at = matrix.data + row * matrix.row_stride + block * factor.block_bytes;
  asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
}

// sums[i][j] are of feature 8 i + lane / 4, and of the two tokens from 8 j + lane % 4 * 2.
using Sums = float2[kGroups][kGroups];

// Adds the products of one stretch. `top` is the first token and `left` the first feature. The
// scales are those of the lane's token and feature.
template <Type kX, Type kWeight>
__device__ __forceinline__ void add_stretch(Sums& sums, const Product& product, uint32_t top,
                                            uint32_t left, int num_tokens, uint32_t stretch,
                                            float x_scale, float weight_scale) {
  const int lane = threadIdx.x % 32, group = lane / 4, pair = lane % 4 * 2;
  uint4 features[kGroups], tokens[kGroups];
#pragma unroll
  for (int i = 0; i < kGroups; ++i) {
    features[i] = load(product.weight, left + 8 * i + group, stretch);
    tokens[i] = load(product.x, top + 8 * i + group, stretch);
  }
#pragma unroll
  for (int i = 0; i < kGroups; i += 2) {
    const float of_features[2] = {__shfl_sync(~0u, weight_scale, 8 * i + group),
                                  __shfl_sync(~0u, weight_scale, 8 * i + 8 + group)};
#pragma unroll
    for (int j = 0; j < kGroups; ++j) {
      if (8 * j >= num_tokens) break;
      const uint4 &upper = features[i], &lower = features[i + 1], &x = tokens[j];
      float part[4] = {};
      mma<kX, kWeight>(part, {upper.x, upper.y}, {lower.x, lower.y}, {x.x, x.y});
      mma<kX, kWeight>(part, {upper.z, upper.w}, {lower.z, lower.w}, {x.z, x.w});
      const float2 of_tokens{__shfl_sync(~0u, x_scale, 8 * j + pair),
                             __shfl_sync(~0u, x_scale, 8 * j + pair + 1)};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        sums[i + half][j].x += part[2 * half] * of_tokens.x * of_features[half];
        sums[i + half][j].y += part[2 * half + 1] * of_tokens.y * of_features[half];
      }
    }
  }
}

// Adds the warps' sums, which meet in `partials`, and stores them.
__device__ __forceinline__ void store(const Sums& sums, const Product& product, uint32_t top,
                                      uint32_t left, int num_tokens) {
  extern __shared__ float partials[];  // By warp, token and feature.
  const int lane = threadIdx.x % 32, per_warp = num_tokens * kPitch;
  float* mine = partials + threadIdx.x / 32 * per_warp + lane / 4;
#pragma unroll
  for (int tile = 0; tile < kGroups * kGroups; ++tile) {
    const int i = tile / kGroups, j = tile % kGroups, token = 8 * j + lane % 4 * 2;
    if (token < num_tokens) mine[token * kPitch + 8 * i] = sums[i][j].x;
    if (token + 1 < num_tokens) mine[(token + 1) * kPitch + 8 * i] = sums[i][j].y;
  }
  __syncthreads();
  const Matrix& out = product.out;
  for (int index = 2 * threadIdx.x; index < num_tokens * kSide; index += 2 * blockDim.x) {
    const int token = index / kSide, feature = index % kSide;
    const int64_t col = int64_t{left} + feature;
    if (col >= out.cols) continue;
    float2 sum{};
    for (int warp = 0; warp < blockDim.x / 32; ++warp) {
      const float* part = partials + warp * per_warp + token * kPitch + feature;
      sum.x += part[0], sum.y += part[1];
    }
    char* at = out.at<char>(int64_t{top} + token, col);
    with_wide_type(out.type, [&](auto type) {
      const float2 bias =
          product.bias ? load_pair<type()>(product.bias + col * size_of(type())) : float2{};
      const float2 old = product.accumulate ? load_pair<type()>(at) : float2{};
      store_pair<type()>(at, sum.x + bias.x + old.x, sum.y + bias.y + old.y);
    });
  }
}

template <Type kX, Type kWeight>
__device__ __forceinline__ void multiply_tile(const Product& product, uint32_t top, uint32_t left) {
  const int num_tokens = min(static_cast<uint32_t>(product.out.rows) - top, uint32_t{kSide});
  const uint32_t warp = threadIdx.x / 32, num_warps = blockDim.x / 32;
  const uint32_t num_blocks = ceil_div(product.x.data.cols, kBlock);
  prefetch(product.weight, left + threadIdx.x % 32, warp);
  wait_for_prerequisites();
  Sums sums = {};
  for (uint32_t block = warp; block < num_blocks; block += num_warps) {
    prefetch(product.weight, left + threadIdx.x % 32, block + num_warps);
    const float x_scale = scale_of(product.x, top + threadIdx.x % 32, block);
    const float weight_scale = scale_of(product.weight, left + threadIdx.x % 32, block);
#pragma unroll 1
    for (uint32_t stretch = 2 * block; stretch < 2 * block + 2; ++stretch) {
      add_stretch<kX, kWeight>(sums, product, top, left, num_tokens, stretch, x_scale,
                               weight_scale);
    }
  }
  launch_dependents();
  store(sums, product, top, left, num_tokens);
}

struct DenseParams {
  Product product;
  int64_t first_row;
};

template <Type kX, Type kWeight>
__global__ void __launch_bounds__(32 * kMaxWarps, 1)
    multiply(const __grid_constant__ DenseParams params) {
  // Blocks that read the same part of the weight are neighbours, so they find it in L2.
  const uint32_t token_tiles = ceil_div(params.product.out.rows - params.first_row, kSide);
  multiply_tile<kX, kWeight>(params.product, params.first_row + blockIdx.x % token_tiles * kSide,
                             blockIdx.x / token_tiles * kSide);
}

// A group's part of an operand, with that many rows.
__device__ __forceinline__ Factor factor_of(const steps::Stack& stack, GroupProduct::Start start,
                                            int rows, int k_steps) {
  Factor factor{stack.operand, stack.in_panels ? int64_t{stack.rows} * kBlock : kBlock};
  factor.data.data += start.top * factor.data.row_stride, factor.data.rows = rows;
  factor.scales.data += start.scales;
  if (stack.in_panels) factor.data.cols = int64_t{k_steps} * kBlock;
  return factor;
}

template <Type kX, Type kWeight>
__global__ void __launch_bounds__(32 * kMaxWarps, 1)
    multiply_groups(const __grid_constant__ GroupedProblem problem) {
  __shared__ alignas(Product) char room[sizeof(Product)];
  wait_for_prerequisites();
  GroupWalk walk(problem, problem.ends, kSide, ceil_div(problem.out.cols, kSide));
  if (!walk.seek(blockIdx.x)) return;
  const GroupProduct& group = walk.product;
  Product& product = *reinterpret_cast<Product*>(room);
  if (threadIdx.x == 0) {
    product = {factor_of(problem.x, group.x, group.rows, group.k_steps),
               factor_of(problem.weight, group.weight, problem.cols, group.k_steps), nullptr,
               problem.out.take_rows(group.out_top, group.rows), problem.accumulate};
  }
  __syncthreads();
  const uint32_t token_tiles = ceil_div(group.rows, kSide);
  multiply_tile<kX, kWeight>(product, walk.index % token_tiles * kSide,
                             walk.index / token_tiles * kSide);
}

// Calls `action` with tags of the operands' FP8 types. At most one is E5M2.
template <typename Action>
auto for_fp8_types(Type x, Type weight, Action action) {
  if (x == Type::kE5M2) return action(TypeTag<Type::kE5M2>{}, TypeTag<Type::kE4M3>{});
  if (weight == Type::kE5M2) return action(TypeTag<Type::kE4M3>{}, TypeTag<Type::kE5M2>{});
  return action(TypeTag<Type::kE4M3>{}, TypeTag<Type::kE4M3>{});
}

Grid grid_of(int64_t tiles, int warps, int64_t tokens) {
  const int shared_bytes = warps * std::min<int64_t>(tokens, kSide) * kPitch * sizeof(float);
  return {dim3(tiles), 32 * warps, shared_bytes};
}

}  // namespace

void launch_portable_gemm(const PortableGemmParams& params, cudaStream_t stream) {
  const int64_t tokens = params.out.rows - params.first_row;
  const int64_t feature_tiles = ceil_div(params.out.cols, kSide);
  // An SM holds kMaxWarps. The token count has no say, so that it changes no token's bits.
  const int most = feature_tiles > current_device_info().num_sms ? kMaxWarps / 2 : kMaxWarps;
  const int warps = std::clamp<int64_t>(ceil_div(params.x.data.cols, kBlock), 1, most);
  const auto kernel = for_fp8_types(params.x.data.type, params.weight.data.type,
                                    [](auto x, auto weight) { return &multiply<x(), weight()>; });
  const Product product{
      {params.x, kBlock}, {params.weight, kBlock}, params.bias, params.out, params.accumulate};
  launch(kernel, "multiplying with the portable kernel",
         grid_of(ceil_div(tokens, kSide) * feature_tiles, warps, tokens), stream,
         DenseParams{product, params.first_row});
}

void launch_portable_gemm(const GroupedProblem& problem, cudaStream_t stream) {
  const Type type = problem.x.operand.data.type;
  const auto kernel =
      type == Type::kBF16 ? multiply_groups<Type::kBF16, Type::kBF16>
      : type == Type::kFP16
          ? multiply_groups<Type::kFP16, Type::kFP16>
          : for_fp8_types(type, problem.weight.operand.data.type,
                          [](auto x, auto weight) { return &multiply_groups<x(), weight()>; });
  const int64_t tiles = problem.most_row_tiles(kSide) * ceil_div(problem.out.cols, kSide);
  launch(kernel, "multiplying groups with the portable kernel",
         grid_of(tiles, std::min(problem.k_steps, kMaxWarps / 4), kSide), stream, problem);
}

}  // namespace fp8overlap
