// The persistent kernel's tiles in a grouped GEMM. Only the device knows how many rows each expert
// has, so the claiming warp finds the tiles as it goes. The clusters take them in turn.
//
// A cluster's two blocks share the weight, so both must work for one expert. Where that has only
// one row tile left, they share its rows instead, and each takes half of the columns.
#pragma once

#include "kernels/groups.cuh"
#include "kernels/sm90/scheduler.cuh"

namespace fp8overlap::sm90 {

constexpr int kGroupTileN = 256;

struct GroupTable : Products<1> {
  struct alignas(16) Tile {
    GroupProduct::Start x, weight_start;
    int left, k_steps;
    int out_top;  // Its first row in the output, with all bits flipped unless all rows exist.
    int packed;

    __device__ static int pack(int rows, bool is_half, bool is_alone) {
      return rows | is_half << 8 | is_alone << 9;
    }
    __device__ explicit operator bool() const { return k_steps; }
    __device__ int rows() const { return packed & 0xff; }
    __device__ bool is_half() const { return packed >> 8 & 1; }
    __device__ bool shares_weight() const { return !(packed >> 9); }
    __device__ static int weight() { return 0; }
  };
  static constexpr bool has_signals = false;

  CUtensorMap x_maps[2];  // With boxes of a whole tile's rows, and of half of them.
  GroupedProblem problem;
  // The strides of x's scales, which are zero where rows or steps share one.
  int scale_row_stride, scale_step_stride;
  int x_panel_rows, weight_panel_rows;

  __device__ __forceinline__ static bool has_no_work() { return false; }
  __device__ __forceinline__ void prefetch_maps() const {
    prefetch_map(x_maps[0]), prefetch_map(x_maps[1]), prefetch_map(weight_maps[0]);
  }
  __device__ __forceinline__ static int k_steps(const Tile& tile) { return tile.k_steps; }
  __device__ __forceinline__ Boxes x_boxes(const Tile& tile) const {
    return {&x_maps[!tile.shares_weight()], tile.x.top, x_panel_rows};
  }
  __device__ __forceinline__ Boxes weight_boxes(const Tile& tile) const {
    return {&weight_maps[0], tile.weight_start.top + tile.left, weight_panel_rows};
  }
  __device__ __forceinline__ RowScales x_scales(const Tile& tile) const {
    return {problem.x.operand.scales.data + tile.x.scales, scale_row_stride, scale_step_stride, 0,
            tile.rows()};
  }
  __device__ __forceinline__ Scales weight_scales(const Tile& tile) const {
    Scales scales = weights[0].scales;
    scales.data += tile.weight_start.scales;
    return scales;
  }
  __device__ __forceinline__ static int out_row(const Tile& tile, int row) {
    return row < tile.rows() ? max(tile.out_top, ~tile.out_top) + row : -1;
  }
  __device__ __forceinline__ static void acquire(const Tile&, uint32_t& seen) {
    if (!seen) wait_for_prerequisites();
    seen = 1;
  }

  __device__ __forceinline__ void claim_tiles(int, Barriers<Tile>& barriers) const {
    wait_for_prerequisites();
    GroupWalk walk(problem, problem.ends, kClusterSize * kTileM, col_tiles);
    for (TileCursor<Tile> cursor;; ++cursor.count) {
      const int n = (cursor.count * gridDim.x + blockIdx.x) / kClusterSize;
      const Tile tile = walk.seek(n) ? tile_of(walk, threadIdx.x % kClusterSize) : Tile{};
      if (!cursor.hand_out(tile, barriers)) return;
    }
  }
  __device__ __forceinline__ static void signal_tiles(Barriers<Tile>&) {}

 private:
  __device__ __forceinline__ Tile tile_of(const GroupWalk& walk, int block) const {
    const GroupProduct& group = walk.product;
    constexpr int kPairRows = kClusterSize * kTileM, kHalfN = kGroupTileN / 2;
    const StripPlace place(walk.index, (group.rows + kPairRows - 1) / kPairRows, col_tiles, 0);
    int top = place.pair * kPairRows, left = place.col * kGroupTileN;
    const bool is_narrow = left + kHalfN >= weights[0].n;
    const bool is_alone = top + kTileM >= group.rows;
    // A tile that is both has work for one block. The other one's columns lie outside the output.
    if (is_alone) {
      left += block * kHalfN;
    } else {
      top += block * kTileM;
    }
    const int rows = min(kTileM, group.rows - top), out_top = group.out_top + top;
    const Scales& scales = problem.x.operand.scales;
    const int scale_rows = scales.scaling == Scaling::k128x128  ? top / kBlock
                           : scales.scaling == Scaling::kTensor ? 0
                                                                : top;
    return {{group.x.top + top, group.x.scales + scale_rows * static_cast<int>(scales.row_stride)},
            group.weight,
            left,
            group.k_steps,
            rows == kTileM ? out_top : ~out_top,
            Tile::pack(rows, is_narrow || is_alone, is_alone)};
  }
};

// Defined in files of their own, so that they compile side by side.
template <Mode kMode, bool kWide>
void launch_groups(const GroupTable& table, int num_tiles, cudaStream_t stream);

}  // namespace fp8overlap::sm90
