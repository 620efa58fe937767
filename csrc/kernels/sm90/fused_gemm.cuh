// The fused kernel: a persistent FP8 GEMM that waits for each shard just before it loads its rows,
// and signals each shard of its output as soon as that is complete.
//
// A cluster of two blocks takes a tile of 256 rows by kTileN columns, and shares the weight's rows
// by multicast. In each block, two warpgroups multiply 64 rows each, and the first warpgroup has
// the supporting roles of fused_load.cuh. Only an attempt waits for peers, and not for long;
// every other wait is for a warp of the same cluster.
#pragma once

#include "kernels/sm90/fused_load.cuh"
#include "kernels/sm90/fused_store.cuh"

namespace fp8overlap::sm90 {

template <int kTileN, Mode kMode>
class Mainloop {
 public:
  __device__ __forceinline__ Mainloop(const FusedParams& params, SharedMemory shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    Epilogue<kTileN> epilogue(params_, shared_, warp_);
    for (TileCursor cursor;; ++cursor.count) {
      code_ = cursor.await(barriers());
      if (code_ == kNoTile) break;
      float sums[kTileN / 2];
      if (params_.x_type == Type::kE5M2) {
        multiply<Type::kE5M2, Type::kE4M3>(sums);
      } else if (params_.weight_type == Type::kE5M2) {
        multiply<Type::kE4M3, Type::kE5M2>(sums);
      } else {
        multiply<Type::kE4M3, Type::kE4M3>(sums);
      }
      if constexpr (kMode != Mode::kBlock) epilogue.scale(tile_, sums, row_scales_, tensor_scale_);
      epilogue.write(tile_, sums);
      if (params_.has_signals) unreported_ = cursor.slot();
    }
    report_stored();
    ptx::cp_async_bulk_wait_group(ptx::n32_t<0>{});
  }

 private:
  // Promotion needs a second set of sums. For the widest tile only half a set fits the registers.
  static constexpr int kPartN = kTileN == 256 ? 128 : kTileN;
  static constexpr int kRowUnits = kTileK / 16;  // A row's bytes, as a descriptor counts them.

  __device__ __forceinline__ Barriers& barriers() const { return shared_.barriers(); }
  __device__ __forceinline__ int row() const { return warp_ * kWarpRows + threadIdx.x % 32 / 4; }

  // Tells the signalling warp about the previous tile. A little way into the next tile its stores
  // have long landed, so this does not wait.
  __device__ __forceinline__ void report_stored() {
    if (unreported_ < 0) return;
    ptx::cp_async_bulk_wait_group(ptx::n32_t<0>{});
    __syncwarp();
    if (threadIdx.x % 32 == 0) ptx::mbarrier_arrive(&barriers().stored[unreported_]);
    unreported_ = -1;
  }

  // Runs while the tile's first product does. The scales have arrived, since its stage has.
  __device__ __forceinline__ void look_ahead() {
    tile_ = Tile(params_, code_, kTileN);
    if constexpr (kMode != Mode::kBlock) {
      row_scales_ = {__ldcg(tile_.row_scale(params_, row())),
                     __ldcg(tile_.row_scale(params_, row() + 8))};
      tensor_scale_ = __ldcg(params_.weights[tile_.weight].scales.data);
    }
  }

  __device__ __forceinline__ void hand_back(int stage) const {
    if (threadIdx.x % 32 < kClusterSize)
      arrive_in_block(barriers().consumed[stage], threadIdx.x % 32);
  }

  // Starts the product of the current stage, for the weight's rows from `first_col` on.
  template <Type kX, Type kWeight, int kCount>
  __device__ __forceinline__ void start(float (&sums)[kCount], int first_col, bool keep) const {
    const uint64_t stage =
        matrix_descriptor(shared_address(shared_.stage(params_, kTileN, stage_.index)));
    const uint64_t x = stage + warp_ / 4 * 64 * kRowUnits;
    const uint64_t weight = stage + (kTileM + first_col) * kRowUnits;
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < kTileK / 32; ++k) {
      wgmma<kX, kWeight>(sums, x + 2 * k, weight + 2 * k, keep || k);
    }
    wgmma_commit();
  }

  template <Type kX, Type kWeight>
  __device__ __forceinline__ void multiply(float (&sums)[kTileN / 2]) {
    const int report_at = min(2, params_.k_steps - 1);
    if constexpr (kMode != Mode::kFast) {
#pragma unroll
      for (float& sum : sums) sum = 0;
    }
    int previous = 0, step = 0;
#pragma unroll 1
    do {
      wait_barrier(barriers().loaded[stage_.index], stage_.parity);
      if constexpr (kMode == Mode::kFast) {
        start<kX, kWeight>(sums, 0, step > 0);
        if (step == 0) look_ahead();
        wgmma_wait<1>();
        if (step > 0) hand_back(previous);
        previous = stage_.index;
      } else {
        promote<kX, kWeight>(sums, step == 0);
      }
      if (step == report_at) report_stored();
      stage_.advance(params_.num_stages);
    } while (++step < params_.k_steps);
    if constexpr (kMode == Mode::kFast) {
      wgmma_wait<0>();
      pin(sums);
      hand_back(previous);
    }
  }

  // Multiplies one stage afresh and adds it in FP32. The other warpgroup multiplies meanwhile.
  template <Type kX, Type kWeight>
  __device__ __forceinline__ void promote(float (&sums)[kTileN / 2], bool starts_tile) {
    constexpr int kRun = scale_run(kTileN);
    const StageScales& scales = shared_.scales(stage_.index);
#pragma unroll
    for (int first = 0; first < kTileN; first += kPartN) {
      float part[kPartN / 2];
      start<kX, kWeight>(part, first, false);
      if (first == 0 && starts_tile) look_ahead();
      float2 factors[kPartN / kRun];
      if constexpr (kMode == Mode::kBlock) {
#pragma unroll
        for (int run = 0; run < kPartN / kRun; ++run) {
          const float col_scale = scales.cols[first / kRun + run];
          factors[run] = {scales.rows[row()] * col_scale, scales.rows[row() + 8] * col_scale};
        }
      }
      wgmma_wait<0>();
      pin(part);
      if (first + kPartN == kTileN) {
        __syncwarp();
        hand_back(stage_.index);
      }
#pragma unroll
      for (int i = 0; i < kPartN / 2; ++i) {
        if constexpr (kMode == Mode::kBlock) {
          const float2 factor = factors[2 * i / kRun];
          sums[first / 2 + i] += part[i] * (i & 2 ? factor.y : factor.x);
        } else {
          sums[first / 2 + i] += part[i];
        }
      }
      pin(sums);  // Or the next part starts first, in registers that do not exist.
    }
  }

  const FusedParams& params_;
  const SharedMemory shared_;
  const int warp_;
  StageCursor stage_;
  uint64_t code_;
  Tile tile_;
  float2 row_scales_;
  float tensor_scale_;
  int unreported_ = -1;
};

__device__ __forceinline__ void cluster_sync() {
  ptx::barrier_cluster_arrive();
  ptx::barrier_cluster_wait();
}

__device__ __forceinline__ void set_up(const FusedParams& params, Barriers& barriers, Mode mode) {
  const int index = threadIdx.x;
  if (index < kMaxStages) {
    ptx::mbarrier_init(&barriers.loaded[index], mode == Mode::kBlock ? 1 + 32 : 1);
    ptx::mbarrier_init(&barriers.consumed[index], kClusterSize * kConsumerWarps);
  }
  if (index < kRingLength) {
    ptx::mbarrier_init(&barriers.claimed[index], 1);
    ptx::mbarrier_init(&barriers.stored[index], uint32_t{kConsumerWarps});
    if (index == 0) ptx::mbarrier_init(&barriers.running_out, 1), barriers.num_signalled = 0;
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }
  if (index == 32) {
    for (const CUtensorMap* map :
         {&params.source_maps[0], &params.source_maps[1], &params.weight_maps[0]}) {
      asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
    }
  }
}

template <int kTileN, Mode kMode>
__global__ void __cluster_dims__(kClusterSize, 1, 1) __launch_bounds__(kThreads, 1)
    fused_gemm(const __grid_constant__ FusedParams params) {
  extern __shared__ __align__(1024) char memory[];
  const SharedMemory shared{memory};
  if (is_needless(params.attempt)) return;
  set_up(params, shared.barriers(), kMode);
  cluster_sync();
  wait_for_prerequisites();
  // The shuffle tells the compiler that the value is the same across the warp.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp < 4) {
    give_registers<40>();
    const bool first_lane = threadIdx.x % 32 == 0;
    if (warp == 0 && first_lane) load_tiles<kTileN>(params, shared);
    if (warp == 1 && kMode == Mode::kBlock) load_scales<kTileN>(params, shared);
    if (warp == 2 && first_lane && params.has_signals) signal_shards<kTileN>(params, shared);
    if (warp == 3 && first_lane && blockIdx.x % kClusterSize == 0) {
      claim_tiles(params, shared.barriers());
    }
    __syncwarp();
  } else {
    take_registers<232>();
    Mainloop<kTileN, kMode>(params, shared, warp - 4).run();
  }
  cluster_sync();  // A block's shared memory must outlive its partner's arrivals there.
}

template <Mode kMode>
void launch_mode(const FusedParams& params, int tile_n, int num_clusters, int shared_bytes,
                 cudaStream_t stream) {
  const auto kernel = tile_n == 256   ? fused_gemm<256, kMode>
                      : tile_n == 192 ? fused_gemm<192, kMode>
                      : tile_n == 160 ? fused_gemm<160, kMode>
                      : tile_n == 128 ? fused_gemm<128, kMode>
                      : tile_n == 96  ? fused_gemm<96, kMode>
                                      : fused_gemm<64, kMode>;
  launch(kernel, "launching the fused kernel",
         {dim3(num_clusters * kClusterSize), kThreads, shared_bytes}, stream, params);
}

}  // namespace fp8overlap::sm90
