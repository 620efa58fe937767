// The persistent kernel's warps that fill its stages: with the operands, and with block scales.
#pragma once

#include "kernels/sm90/scheduler.cuh"

namespace fp8overlap::sm90 {

// The next tile is claimed this many stages before the loads of the current one end.
constexpr int kClaimLeadSteps = 5;

// Orders this thread's loads after the previous kernel, and after the arrival of a tile's shard,
// which the claim has waited for. `seen` has a bit for each shard.
__device__ __forceinline__ void acquire_shard(const PersistentParams& params, const Tile& tile,
                                              uint32_t& seen) {
  if (seen >> tile.shard() & 1) return;
  if (!seen) wait_for_prerequisites();
  seen |= 1u << tile.shard();
  if (const uint32_t* flag = params.shards[tile.shard()].wait) {
    load_acquire(*flag);
    ptx::fence_proxy_async();  // TMA reads through another proxy than the flag was.
  }
}

// One warp. Each block loads its own rows of x, and half of the weight's for both blocks.
template <typename Config>
__device__ __forceinline__ void load_tiles(const PersistentParams& params,
                                           typename Config::Shared& shared) {
  constexpr int kBoxRows = weight_box_rows(Config::kTileN);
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
    if (elect_one()) expect_bytes(barriers.claimed[cursor.slot()], sizeof(Tile));
    const Tile tile = cursor.await(barriers);
    if (!tile) return launch_dependents();
    const CUtensorMap* x_map = &params.source_maps[params.second_source >> tile.shard() & 1];
    const int top = params.shards[tile.shard()].source_row + tile.top;
    const int num_boxes = Config::kHalves && !tile.is_half() ? 2 : 1;
    acquire_shard(params, tile, seen);
    for (int step = 0; step < params.k_steps; ++step, stage.advance(Config::kStages)) {
      wait_barrier(barriers.consumed[stage.index], stage.parity ^ 1);
      if (!elect_one()) continue;
      uint64_t& loaded = barriers.loaded[stage.index];
      auto& room = shared.stages[stage.index];
      expect_bytes(loaded, (kTileM + num_boxes * kClusterSize * kBoxRows) * kTileK);
      ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, room.x, x_map,
                                {step * kTileK, top}, &loaded);
#pragma unroll
      for (int box = 0; box < (Config::kHalves ? 2 : 1); ++box) {
        if (box == num_boxes) break;
        const int row = (box * kClusterSize + block) * kBoxRows;
        ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, room.weight + row * kTileK,
                                  &params.weight_maps[tile.weight()],
                                  {step * kTileK, tile.left + row}, &loaded, kBothBlocks);
      }
      if (step == claim_at && block == 0) ptx::mbarrier_arrive(&barriers.running_out);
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
    const Tile tile = cursor.await(barriers);
    if (!tile) return;
    acquire_shard(params, tile, seen);
    const ShardEntry& shard = params.shards[tile.shard()];
    const PersistentParams::Weight& weight = params.weights[tile.weight()];
    // Scales past the matrices' ends are left as they are; their results are never stored.
    const int rows_left = shard.rows - tile.top - lane;
    const int first_col = tile.left + lane * Config::kScaleRun;
    const float* rows = row_scale(params, tile, lane);
    const float* cols = weight.scales.at(first_col);
    for (int step = 0; step < params.k_steps; ++step, stage.advance(Config::kStages)) {
      sleep_on_barrier(barriers.scales_read[stage.index], stage.parity ^ 1);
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
