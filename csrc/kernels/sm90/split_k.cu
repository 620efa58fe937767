// The GEMM for few tokens, or for few tiles. Its time is that of reading the weights once.
//
// The weight is WGMMA's first operand, whose 64 rows are fixed, and the tokens are its second,
// which may be narrow. A block takes one tile over one part of K. The blocks of a cluster have the
// parts of the same tile, and add them through shared memory in a fixed order, so bits repeat.
#include <algorithm>

#include "cuda/clusters.h"
#include "cuda/context.h"
#include "kernels/launch.cuh"
#include "kernels/numbers.cuh"
#include "kernels/sm90/gemm.h"
#include "kernels/sm90/instructions.cuh"
#include "kernels/sm90/tensor_map.h"

namespace fp8overlap::sm90 {
namespace {

constexpr int kMaxTileN = 128, kMaxStages = 12;
constexpr int kPrefetchedSteps = 3;  // More slow down the kernel before this one.
// Two threads for each of the weight's rows multiply. A warp more loads, and one loads scales.
constexpr int threads_for(int tile_n) { return 2 * tile_n + 64; }
// Rows of sums are this much longer than the tile's, which spreads them over the banks.
constexpr int kPadding = 4;

struct SplitParams {
  CUtensorMap x_map, weight_maps[kMaxFusedWeights];
  Operand x;
  steps::Product products[kMaxFusedWeights];
  // Where each product's columns start, in tiles. Those that are absent start after the last tile.
  int first_tiles[kMaxFusedWeights];
  Matrix addend;
  int num_products, tile_n, token_tiles, splits, num_stages, loaded_bytes, prefetched_steps;
  int k_steps, step_cols;  // A step is 128 bytes of K.
  bool evicts_weights;     // Whether L2 is asked to drop them first.

  __device__ __forceinline__ int product_of(int tile) const {
    int index = 0;
#pragma unroll
    for (int i = 1; i < kMaxFusedWeights; ++i) index += tile >= first_tiles[i];
    return index;
  }
};

// The stages follow it, each with the weight's rows and then the tokens. At the end the sums take
// their place.
template <int kTokens>
struct alignas(1024) Header {
  struct Scales {
    float weight[kMaxTileN], x[kTokens];
  } scales[kMaxStages];
  uint64_t loaded[kMaxStages], consumed[kMaxStages];
  uint64_t scales_loaded;  // Tensor and row scales come only once, into the first stage's place.
};

template <int kTokens>
class Block {
 public:
  __device__ __forceinline__ Block(const SplitParams& params, char* memory)
      : params_(params),
        header_(*reinterpret_cast<Header<kTokens>*>(memory)),
        stages_(memory + sizeof(Header<kTokens>)),
        tile_(blockIdx.x / params.splits / params.token_tiles),
        index_(params.product_of(tile_)),
        part_(blockIdx.x % params.splits),
        top_(blockIdx.x / params.splits % params.token_tiles * kTokens),
        left_((tile_ - params.first_tiles[index_]) * params.tile_n),
        first_step_(part_ * params.k_steps / params.splits),
        end_step_((part_ + 1) * params.k_steps / params.splits) {}

  __device__ __forceinline__ void run() {
    const int warp = warp_index(), num_consumers = params_.tile_n / 16;
    set_up(num_consumers);
    __syncthreads();
    float sums[kTokens / 2] = {};
    if (warp < num_consumers) {
      wait_for_prerequisites();
      launch_dependents();
      const Type of_weight = product().weight.data.type, of_x = params_.x.data.type;
      if (is_fp8(of_x)) {
        with_operand_types<false>(of_weight, of_x, [&](auto weight, auto x) {
          blockwise() ? multiply<weight(), x(), true>(sums, warp)
                      : multiply<weight(), x(), false>(sums, warp);
        });
      } else if constexpr (kTokens < 128) {
        with_operand_types<true>(of_weight, of_x, [&](auto weight, auto x) {
          multiply<weight(), x(), false>(sums, warp);
        });
      }
    } else {
      if (warp > num_consumers) {
        if (is_fp8(params_.x.data.type)) load_scales();
      } else if (elect_one()) {
        load_tiles();
      }
      __syncwarp();
      wait_for_prerequisites();
    }
    __syncthreads();
    if (warp < num_consumers) share(sums, warp);
    if (params_.splits == 1) {
      __syncthreads();
      return add_and_store<1>();
    }
    cluster_sync();
    params_.splits <= 2   ? add_and_store<2>()
    : params_.splits <= 4 ? add_and_store<4>()
                          : add_and_store<kMaxSplits>();
    cluster_exit();
  }

 private:
  __device__ __forceinline__ static int lane() { return threadIdx.x % 32; }
  __device__ __forceinline__ const steps::Product& product() const {
    return params_.products[index_];
  }
  __device__ __forceinline__ const CUtensorMap& weight_map() const {
    return params_.weight_maps[index_];
  }
  __device__ __forceinline__ bool blockwise() const { return params_.x.scales.blockwise(); }
  __device__ __forceinline__ char* stage_at(int index) const {
    return stages_ + index * (params_.tile_n + kTokens) * kBlock;
  }
  __device__ __forceinline__ float* sum_at(int token, int col) const {
    return reinterpret_cast<float*>(stages_) + token * (params_.tile_n + kPadding) + col;
  }

  __device__ __forceinline__ void set_up(int num_consumers) const {
    if (threadIdx.x < kMaxStages) {
      ptx::mbarrier_init(&header_.loaded[threadIdx.x], blockwise() ? 1 + 32 : 1);
      ptx::mbarrier_init(&header_.consumed[threadIdx.x], 32 * num_consumers);
      if (threadIdx.x == 0) ptx::mbarrier_init(&header_.scales_loaded, 32);
      ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    }
    if (threadIdx.x == 32) prefetch_map(weight_map()), prefetch_map(params_.x_map);
  }

  // One thread. The weight starts on its way while the previous kernel still runs. That kernel may
  // be writing it, so it only goes as far as L2, which stays coherent.
  __device__ __forceinline__ void load_tiles() const {
    for (int step = first_step_; step < min(end_step_, first_step_ + params_.prefetched_steps);
         ++step) {
      prefetch_box(weight_map(), step * params_.step_cols, left_);
    }
    wait_for_prerequisites();
    StageCursor stage;
    for (int step = first_step_; step < end_step_; ++step, stage.advance(params_.num_stages)) {
      wait_barrier(header_.consumed[stage.index], stage.parity ^ 1);
      uint64_t& loaded = header_.loaded[stage.index];
      char* room = stage_at(stage.index);
      expect_bytes(loaded, params_.loaded_bytes);
      const int col = step * params_.step_cols;
      if (params_.evicts_weights) {
        stream_box(room, weight_map(), col, left_, loaded);
      } else {
        ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, room, &weight_map(),
                                  {col, left_}, &loaded);
      }
      ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global,
                                room + params_.tile_n * kBlock, &params_.x_map, {col, top_},
                                &loaded);
    }
  }

  // One warp.
  __device__ __forceinline__ void load_scales() const {
    const Scales &x = params_.x.scales, &weight = product().weight.scales;
    const auto stride_of = [](const Scales& scales) {
      const bool by_row = scales.scaling == Scaling::kRow || scales.scaling == Scaling::k1x128;
      return by_row ? scales.row_stride : 0;
    };
    const int64_t x_stride = stride_of(x), weight_stride = stride_of(weight);
    const float* of_x = x.at(top_ + lane(), first_step_);
    const float* of_weight = weight.at(left_ + lane(), first_step_);
    const int tokens = product().out.rows - top_ - lane();
    const int cols = min(static_cast<int>(product().out.cols) - left_, params_.tile_n) - lane();
    const auto load = [&](int index, uint64_t& loaded) {
      copy_floats_async<kMaxTileN>(header_.scales[index].weight, of_weight, weight_stride, cols);
      copy_floats_async<kTokens>(header_.scales[index].x, of_x, x_stride, tokens);
      ptx::cp_async_mbarrier_arrive_noinc(&loaded);
    };
    wait_for_prerequisites();
    if (!blockwise()) return load(0, header_.scales_loaded);
    StageCursor stage;
    for (int step = first_step_; step < end_step_; ++step, stage.advance(params_.num_stages)) {
      wait_barrier(header_.consumed[stage.index], stage.parity ^ 1);
      load(stage.index, header_.loaded[stage.index]);
      of_x += x.col_stride, of_weight += weight.col_stride;
    }
  }

  // Tokens and columns past the matrices' ends get whatever is in shared memory, and are dropped.
  template <Type kWeight, Type kX, bool kBlockwise>
  __device__ __forceinline__ void multiply(float (&sums)[kTokens / 2], int warp) const {
    const int row = 16 * warp + lane() / 4;
    float part[kTokens / 2];
    const auto add_scaled_part = [&](int index) {
      const auto& scales = header_.scales[index];
      add_scaled(sums, part, {scales.weight[row], scales.weight[row + 8]}, scales.x);
    };
    StageCursor stage;
    const auto start = [&] {
      const uint64_t room = matrix_descriptor(stage_at(stage.index));
      wgmma_fence();
      multiply_stage<kWeight, kX>(part, rows_on(room, warp / 4 * 64), rows_on(room, params_.tile_n),
                                  false);
      wgmma_commit();
    };
    const auto finish = [&](int index) {
      wgmma_wait<0>();
      pin(part);
      if constexpr (kBlockwise) {
        add_scaled_part(index);
      } else {
#pragma unroll
        for (int i = 0; i < kTokens / 2; ++i) sums[i] += part[i];
      }
      pin(sums);
    };
    wait_barrier(header_.loaded[0], 0);
    start();
#pragma unroll 1
    for (int step = first_step_ + 1; step < end_step_; ++step) {
      const int index = stage.index;
      stage.advance(params_.num_stages);
      wait_barrier(header_.loaded[stage.index], stage.parity);
      finish(index);
      start();
      ptx::mbarrier_arrive(&header_.consumed[index]);
    }
    finish(stage.index);
    if (kBlockwise || !is_fp8(kX)) return;
    wait_barrier(header_.scales_loaded, 0);
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) part[i] = sums[i], sums[i] = 0;
    add_scaled_part(0);
  }

  // Leaves the sums in shared memory, the way round that the output has them.
  __device__ __forceinline__ void share(const float (&sums)[kTokens / 2], int warp) const {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      *sum_at(i / 4 * 8 + lane() % 4 * 2 + i % 2, 16 * warp + lane() / 4 + (i & 2) * 4) = sums[i];
    }
  }

  // The cluster's threads take four columns of a token at a time, with kMaxSplits loads in flight.
  // There are at most kParts parts.
  template <int kParts>
  __device__ __forceinline__ void add_and_store() const {
    constexpr int kBatch = kMaxSplits / kParts;
    const int quads = params_.tile_n / 4, col = threadIdx.x % quads * 4;
    const int stride = blockDim.x / quads * params_.splits;
    const int tokens = min(kTokens, static_cast<int>(product().out.rows) - top_);
    if (left_ + col >= product().out.cols) return;
#pragma unroll 1
    for (int first = threadIdx.x / quads * params_.splits + part_; first < tokens;
         first += kBatch * stride) {
      float4 parts[kBatch][kParts] = {};
#pragma unroll
      for (int i = 0; i < kMaxSplits; ++i) {
        const int token = first + i / kParts * stride, part = i % kParts;
        if (token >= tokens || part >= params_.splits) continue;
        const float* at = sum_at(token, col);
        parts[i / kParts][part] =
            kParts == 1 ? *reinterpret_cast<const float4*>(at) : load_in_block(at, part);
      }
      with_wide_type(product().out.type, [&](auto type) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (first + i * stride < tokens)
            store<type()>(parts[i], top_ + first + i * stride, left_ + col);
        }
      });
    }
  }

  template <Type kType, int kParts>
  __device__ __forceinline__ void store(const float4 (&parts)[kParts], int token, int col) const {
    float4 sum = parts[0];
    const auto add = [&](float4 term) {
      sum.x += term.x, sum.y += term.y, sum.z += term.z, sum.w += term.w;
    };
    const auto add_from = [&](const char* from) {
      const float2 low = load_pair<kType>(from), high = load_pair<kType>(from + 2 * size_of(kType));
      add({low.x, low.y, high.x, high.y});
    };
#pragma unroll
    for (int part = 1; part < kParts; ++part) add(parts[part]);
    char* at = product().out.data + (token * product().out.row_stride + col) * size_of(kType);
    if (product().bias) add_from(product().bias.data + int64_t{col} * size_of(kType));
    const Matrix& addend = params_.addend;
    if (addend) add_from(addend.data + (token * addend.row_stride + col) * size_of(kType));
    if constexpr (kType == Type::kFP32) {
      *reinterpret_cast<float4*>(at) = sum;
    } else {
      *reinterpret_cast<uint2*>(at) = {pack_pair<kType>(sum.x, sum.y),
                                       pack_pair<kType>(sum.z, sum.w)};
    }
  }

  const SplitParams& params_;
  Header<kTokens>& header_;
  char* const stages_;
  const int tile_, index_, part_, top_, left_, first_step_, end_step_;
};

template <int kTokens>
__global__ void __launch_bounds__(threads_for(kMaxTileN), kTokens < 128 ? 2 : 1)
    split_k_gemm(const __grid_constant__ SplitParams params) {
  extern __shared__ __align__(1024) char memory[];
  Block<kTokens>(params, memory).run();
}

template <int kTokens>
void launch_tokens(SplitParams& params, cudaStream_t stream) {
  const int tile_n = params.tile_n, stage_bytes = (tile_n + kTokens) * kBlock;
  const int box_tokens = std::min<int64_t>(kTokens, params.x.data.rows);
  params.x_map = tensor_map(params.x.data, box_tokens, params.step_cols);
  int tiles = 0;
  for (int index = 0; index < kMaxFusedWeights; ++index) {
    params.first_tiles[index] = tiles;
    if (index >= params.num_products) continue;
    const steps::Product& product = params.products[index];
    params.weight_maps[index] = tensor_map(product.weight.data, tile_n, params.step_cols);
    tiles += ceil_div(product.out.cols, tile_n);
  }
  params.loaded_bytes = (tile_n + box_tokens) * kBlock;
  params.token_tiles = ceil_div(params.x.data.rows, kTokens);
  // Two blocks share an SM if their registers fit, also with a block of the next kernel.
  const bool alone = kTokens == 128 && tile_n == 128;
  const int room = (alone ? kSharedBytes : kSharedBytes / 2 - 1024) - sizeof(Header<kTokens>);
  params.num_stages = std::min<int>(
      {kMaxStages, room / stage_bytes, static_cast<int>(ceil_div(params.k_steps, params.splits))});
  const int sums_bytes = kTokens * (tile_n + kPadding) * sizeof(float);
  const int shared_bytes =
      sizeof(Header<kTokens>) + std::max(params.num_stages * stage_bytes, sums_bytes);
  const int blocks = tiles * params.token_tiles * params.splits;
  launch(split_k_gemm<kTokens>, "launching the split-K GEMM",
         {dim3(blocks), threads_for(tile_n), shared_bytes, params.splits}, stream, params);
}

void launch_step(const steps::SplitGemm& step, int tile_tokens, bool evicts_weights,
                 cudaStream_t stream) {
  SplitParams params{};
  params.x = step.x, params.num_products = copy_list(step.products, params.products);
  params.addend = step.addend, params.tile_n = step.tile_n, params.evicts_weights = evicts_weights;
  params.prefetched_steps = step.prefetched_steps;
  params.step_cols = kBlock / size_of(step.x.data.type);
  params.k_steps = ceil_div(step.x.data.cols, params.step_cols);
  params.splits = std::min({step.splits, params.k_steps, largest_cluster()});
  const auto launch = tile_tokens == 16   ? launch_tokens<16>
                      : tile_tokens == 32 ? launch_tokens<32>
                      : tile_tokens == 64 ? launch_tokens<64>
                                          : launch_tokens<128>;
  launch(params, stream);
}

}  // namespace

void launch_split_k(const steps::Gemm& step, int tile_tokens, int tile_n, int splits,
                    cudaStream_t stream) {
  const Matrix addend = step.accumulate ? step.product.out : Matrix{};
  launch_step({step.stream, step.x, {step.product}, addend, tile_n, splits, kPrefetchedSteps},
              tile_tokens, false, stream);
}

}  // namespace fp8overlap::sm90

void fp8overlap::steps::SplitGemm::queue(const Context& context) const {
  const int64_t tokens = x.data.rows;
  // The weights would otherwise push the small kernels' code and data out of L2.
  sm90::launch_step(*this, tokens <= 16 ? 16 : tokens <= 32 ? 32 : 64, true, context.stream);
}
