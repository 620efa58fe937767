// How tiles reach the persistent kernel's warps. One warp of each cluster claims each tile just
// early enough that the loads never wait for it, works out where it lies, and hands it to the
// others.
//
// Which tiles there are is up to a Table: shard_table.cuh has the dense GEMM's, group_table.cuh the
// grouped GEMM's. It is the kernel's parameter, derives from Products, and has:
// - `Tile`, one block's part of a tile. It is false after the last, and has `left`, `is_half()`,
//   `weight()`, `shares_weight()` and `out_top`, which is negative unless all rows exist and
//   adjoin;
// - for a tile: `k_steps`, `x_boxes`, `weight_boxes`, `x_scales`, `weight_scales` and `out_row`;
// - `acquire(tile, seen)`, which orders a thread's loads after all that wrote the tile's operands;
// - `claim_tiles`, the claiming warp's work, and `signal_tiles`, another's if `has_signals`.
#pragma once

#include "kernels/launch.cuh"
#include "kernels/sm90/config.cuh"

namespace fp8overlap::sm90 {

// Pairs of row tiles that walk the weight together; their rows stay in L2 meanwhile.
constexpr int kStripPairs = 8;

// The n-th tile of a part of the output, which is walked strip by strip and column by column.
// Strips go back and forth, so that each starts on the columns that are still in L2.
struct StripPlace {
  int pair, col;

  __device__ __forceinline__ StripPlace(int n, int num_pairs, int col_tiles, int first_strip) {
    const int strip = n / (kStripPairs * col_tiles);
    n -= strip * kStripPairs * col_tiles;
    const int height = min(kStripPairs, num_pairs - strip * kStripPairs);
    pair = strip * kStripPairs + n % height;
    col = (first_strip + strip) % 2 ? col_tiles - 1 - n / height : n / height;
  }
};

// An operand's boxes for a tile: side by side from row `top` on, or in panels that far apart.
struct Boxes {
  const CUtensorMap* map;
  int top;
  int panel_rows = 0;

  __device__ __forceinline__ int col(int step) const { return panel_rows ? 0 : step * kTileK; }
  __device__ __forceinline__ int row(int step) const { return top + step * panel_rows; }
};

// The scales of a tile's rows of x.
struct RowScales {
  const float* data;
  int row_stride, step_stride;
  int top, end;  // The tile's first row, and the first that does not exist.

  // Rows past the end are computed but never stored; they borrow the last row's scale.
  __device__ __forceinline__ const float* at(int row) const {
    return data + int64_t{min(top + row, end - 1)} * row_stride;
  }
};

// The output's row for the first of `count` of a tile's rows from `top` on. Negative unless they
// all exist, and adjoin there.
template <typename Table>
__device__ __forceinline__ int out_rows(const Table& table, const typename Table::Tile& tile,
                                        int top, int count) {
  const int first = table.out_row(tile, top);
  return table.out_row(tile, top + count - 1) == first + count - 1 ? first : -1;
}

// A warp's place in the sequence of its block's tiles.
template <typename Tile>
struct TileCursor {
  static constexpr int kWords = sizeof(Tile) / sizeof(int);
  uint32_t count = 0;

  __device__ __forceinline__ int slot() const { return count % kRingLength; }
  __device__ __forceinline__ uint32_t parity() const { return count / kRingLength % 2; }

  __device__ __forceinline__ Tile await(Barriers<Tile>& barriers) const {
    sleep_on_barrier(barriers.claimed[slot()], parity());
    Tile tile = barriers.tiles[slot()];
#pragma unroll
    for (int& word : reinterpret_cast<int (&)[kWords]>(tile)) word = uniform(word);
    return tile;
  }

  // For the claiming warp, whose first lanes each have one block's tile. Unless that was the end,
  // it returns true when the next tile is due.
  __device__ __forceinline__ bool hand_out(const Tile& tile, Barriers<Tile>& barriers) const {
    const int lane = threadIdx.x % 32;
    if (count == 0) ptx::barrier_cluster_wait();
    if (lane < kClusterSize) {
      auto* to = static_cast<int*>(__cluster_map_shared_rank(&barriers.tiles[slot()], lane));
      auto* claimed =
          static_cast<uint64_t*>(__cluster_map_shared_rank(&barriers.claimed[slot()], lane));
#pragma unroll
      for (int i = 0; i < kWords / 4; ++i) {
        ptx::st_async(to + 4 * i, reinterpret_cast<const int (&)[kWords / 4][4]>(tile)[i], claimed);
      }
    }
    if (!tile) return false;
    sleep_on_barrier(barriers.running_out, count % 2);
    return true;
  }
};

}  // namespace fp8overlap::sm90
