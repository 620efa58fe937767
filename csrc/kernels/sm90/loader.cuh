// The persistent kernel's warps that fill its stages: with the operands, and with block scales.
#pragma once

#include "kernels/sm90/scheduler.cuh"

namespace fp8overlap::sm90 {

// The next tile is claimed this many stages before the loads of the current one end.
constexpr int kClaimLeadSteps = 4;

// Orders this thread's loads after the previous kernel, and after the arrival of a tile's shard,
// which the claim has waited for. `seen` has a bit for each shard.
__device__ __forceinline__ void acquire_shard(const PersistentParams& params, const Tile& tile,
                                              uint32_t& seen) {
  if (seen >> tile.shard & 1) return;
  if (!seen) wait_for_prerequisites();
  seen |= 1u << tile.shard;
  if (const uint32_t* flag = params.shards[tile.shard].wait) {
    load_acquire(*flag);
    ptx::fence_proxy_async();  // TMA reads through another proxy than the flag was.
  }
}

// One thread. Each block loads its own rows of x, and half of the weight's for both blocks.
template <typename Config>
__device__ __forceinline__ void load_tiles(const PersistentParams& params,
                                           typename Config::Shared& shared) {
  constexpr int kHalf = Config::kTileN / kClusterSize;
  constexpr uint16_t kBothBlocks = 0b11;
  Barriers& barriers = shared.barriers;
  const int block = blockIdx.x % kClusterSize;
  const int claim_at = max(0, params.k_steps - kClaimLeadSteps);
  StageCursor stage;
  uint32_t seen = 0;
  for (TileCursor cursor;; ++cursor.count) {
    const volatile uint32_t& num_signalled = barriers.num_signalled;
    while (params.has_signals && num_signalled + kMaxSignalLag < cursor.count) {
    }
    expect_bytes(barriers.claimed[cursor.slot()], sizeof(uint64_t));
    const uint64_t code = cursor.await(barriers);
    if (code == kNoTile) return launch_dependents();
    const Tile tile(params, code, Config::kTileN);
    const CUtensorMap* x_map = &params.source_maps[params.second_source >> tile.shard & 1];
    const int top = params.shards[tile.shard].source_row + tile.top;
    acquire_shard(params, tile, seen);
    for (int step = 0; step < params.k_steps; ++step, stage.advance(Config::kStages)) {
      if (step == claim_at && block == 0) ptx::mbarrier_arrive(&barriers.running_out);
      wait_barrier(barriers.consumed[stage.index], stage.parity ^ 1);
      uint64_t& loaded = barriers.loaded[stage.index];
      auto& room = shared.stages[stage.index];
      expect_bytes(loaded, sizeof(room));
      ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, room.x, x_map,
                                {step * kTileK, top}, &loaded);
      ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global,
                                room.weight + block * kHalf * kTileK,
                                &params.weight_maps[tile.weight],
                                {step * kTileK, tile.left + block * kHalf}, &loaded, kBothBlocks);
    }
  }
}

// One warp. The scales may have any strides, so they come by plain asynchronous copies.
template <typename Config>
__device__ __forceinline__ void load_scales(const PersistentParams& params,
                                            typename Config::Shared& shared) {
  constexpr int kNumCols = Config::kTileN / Config::kScaleRun;
  Barriers& barriers = shared.barriers;
  const int lane = threadIdx.x % 32;
  StageCursor stage;
  uint32_t seen = 0;
  for (TileCursor cursor;; ++cursor.count) {
    const uint64_t code = cursor.await(barriers);
    if (code == kNoTile) return;
    const Tile tile(params, code, Config::kTileN);
    acquire_shard(params, tile, seen);
    const ShardEntry& shard = params.shards[tile.shard];
    const PersistentParams::Weight& weight = params.weights[tile.weight];
    // Scales past the matrices' ends are left as they are; their results are never stored.
    const int rows_left = shard.rows - tile.top - lane;
    const int first_col = tile.left + lane * Config::kScaleRun;
    const float* rows = tile.row_scale(params, lane);
    const float* cols = weight.scales.at(first_col);
    for (int step = 0; step < params.k_steps; ++step, stage.advance(Config::kStages)) {
      wait_barrier(barriers.consumed[stage.index], stage.parity ^ 1);
      auto& scales = shared.scales[stage.index];
      copy_floats_async<kTileM>(scales.rows, rows, shard.scale_row_stride, rows_left);
      copy_floats_async<kNumCols>(scales.cols, cols, weight.scales.row_stride,
                                  weight.n - first_col);
      rows += shard.scale_col_stride;
      cols += weight.scales.col_stride;
      ptx::cp_async_mbarrier_arrive_noinc(&barriers.loaded[stage.index]);
    }
  }
}

}  // namespace fp8overlap::sm90
