// The persistent kernel's warps that fill its stages: with the operands, and with block scales.
#pragma once

#include "kernels/sm90/scheduler.cuh"

namespace fp8overlap::sm90 {

// The next tile is claimed this many stages before the loads of the current one end.
constexpr int kClaimLeadSteps = 5;

// One warp. Of the operand that the two blocks share, each loads half for both.
template <typename Config>
__device__ __forceinline__ void load_tiles(const typename Config::Table& table,
                                           typename Config::Shared& shared) {
  constexpr int kBoxRows = weight_box_rows(Config::kTileN);
  constexpr uint16_t kBothBlocks = 0b11;
  auto& barriers = shared.barriers;
  const int block = blockIdx.x % kClusterSize;
  StageCursor stage;
  uint32_t seen = 0;
  for (TileCursor<typename Config::Tile> cursor;; ++cursor.count) {
    const volatile uint32_t& num_signalled = barriers.num_signalled;
    while (table.has_signals && num_signalled + kMaxSignalLag < cursor.count) {
    }
    if (elect_one()) expect_bytes(barriers.claimed[cursor.slot()], sizeof(typename Config::Tile));
    const auto tile = cursor.await(barriers);
    if (!tile) return launch_dependents();
    const Boxes x = table.x_boxes(tile), weight = table.weight_boxes(tile);
    const int num_boxes = Config::kHalves && !tile.is_half() ? 2 : 1;
    const int k_steps = table.k_steps(tile), claim_at = max(0, k_steps - kClaimLeadSteps);
    table.acquire(tile, seen);
    for (int step = 0; step < k_steps; ++step, stage.advance(Config::kStages)) {
      wait_barrier(barriers.consumed[stage.index], stage.parity ^ 1);
      if (!elect_one()) continue;
      uint64_t& loaded = barriers.loaded[stage.index];
      auto& room = shared.stages[stage.index];
      const auto load = [&](char* to, const Boxes& from, int row, auto... blocks) {
        ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, to + row * kTileK,
                                  from.map, {from.col(step), from.row(step) + row}, &loaded,
                                  blocks...);
      };
      expect_bytes(loaded, (kTileM + num_boxes * kClusterSize * kBoxRows) * kTileK);
      if (tile.shares_weight()) {
        load(room.x, x, 0);
        load(room.weight, weight, block * kBoxRows, kBothBlocks);
        if (num_boxes == 2)
          load(room.weight, weight, (kClusterSize + block) * kBoxRows, kBothBlocks);
      } else {  // Such a tile is a half.
        load(room.x, x, block * kTileM / kClusterSize, kBothBlocks);
        load(room.weight, weight, 0), load(room.weight, weight, kBoxRows);
      }
      if (step == claim_at && block == 0) ptx::mbarrier_arrive(&barriers.running_out);
    }
  }
}

// One warp. The scales may have any strides, so they come by plain asynchronous copies.
template <typename Config>
__device__ __forceinline__ void load_scales(const typename Config::Table& table,
                                            typename Config::Shared& shared) {
  constexpr int kNumCols = Config::kTileN / Config::kScaleRun;
  auto& barriers = shared.barriers;
  const int lane = threadIdx.x % 32;
  StageCursor stage;
  uint32_t seen = 0;
  for (TileCursor<typename Config::Tile> cursor;; ++cursor.count) {
    const auto tile = cursor.await(barriers);
    if (!tile) return;
    table.acquire(tile, seen);
    const RowScales x = table.x_scales(tile);
    const Scales& weight = table.weight_scales(tile);
    // Scales past the matrices' ends are left as they are; their results are never stored.
    const int rows_left = x.end - x.top - lane;
    const int first_col = tile.left + lane * Config::kScaleRun;
    const int cols_left = table.weights[tile.weight()].n - first_col;
    const float *rows = x.at(lane), *cols = weight.at(first_col);
    for (int steps = table.k_steps(tile); steps; --steps, stage.advance(Config::kStages)) {
      sleep_on_barrier(barriers.scales_read[stage.index], stage.parity ^ 1);
      auto& scales = shared.scales[stage.index];
      copy_floats_async<kTileM>(scales.rows, rows, x.row_stride, rows_left);
      copy_floats_async<kNumCols>(scales.cols, cols, weight.row_stride, cols_left);
      rows += x.step_stride;
      cols += weight.col_stride;
      ptx::cp_async_mbarrier_arrive_noinc(&barriers.loaded[stage.index]);
    }
  }
}

}  // namespace fp8overlap::sm90
