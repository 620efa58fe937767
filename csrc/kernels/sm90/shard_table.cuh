// The persistent kernel's tiles in a dense GEMM, which is a table of shards: who takes which tile,
// when a tile may start, and when a shard of them is complete.
#pragma once

#include "kernels/attempt.cuh"
#include "kernels/peers.h"
#include "kernels/sm90/scheduler.cuh"

namespace fp8overlap::sm90 {

constexpr int kNumSources = 2;  // A gather's own shard may lie apart from the others.

// A row of the table of shards, in the terms of the tensor maps.
struct ShardEntry {
  const uint32_t* wait;  // Null where there is none, as is `signal`.
  uint32_t* signal;
  const float* scales;
  int scale_row_stride, scale_col_stride;
  int rows;
  int end_tile;    // The row tiles of this shard and of those before it.
  int source_row;  // In its source's map.
  // The first row in the outputs' maps. After every `segment_rows` the shard's rows start again
  // ShardTable::segment_period further on.
  int out_row, segment_rows;
  // If it leaves in FP8: the offset of its scales from the wire's start, in units of 16 bytes. They
  // are column-major. Otherwise negative.
  int wire_scales;
};

struct ShardTable : Products<kMaxFusedWeights> {
  struct alignas(16) Tile {
    int top, left;  // Within the shard, and within the weight.
    int out_top;
    int packed;

    __device__ static Tile none() { return {-1, 0, 0, 0}; }
    __device__ static int pack(int shard, int weight, bool is_half) {
      return shard | weight << 8 | is_half << 16;
    }
    __device__ explicit operator bool() const { return top >= 0; }
    __device__ int shard() const { return packed & 0xff; }
    __device__ int weight() const { return packed >> 8 & 0xff; }
    __device__ bool is_half() const { return packed >> 16; }
    __device__ static bool shares_weight() { return true; }
  };

  CUtensorMap source_maps[kNumSources], wire_map;
  Output wire;
  int num_shards, segment_period;
  int num_steps;
  int num_tiles, whole_tiles;  // Those after the whole ones are halves.
  uint32_t second_source;      // A bit for each shard that lies in the second source map.
  bool has_signals;
  Attempt attempt;
  DeviceState* state;        // Null without a buffer.
  int band_ends[kMaxRanks];  // In pairs of row tiles.
  ShardEntry shards[kMaxRanks];

  __device__ __forceinline__ bool has_no_work() const { return is_needless(attempt); }
  __device__ __forceinline__ void prefetch_maps() const {
    prefetch_map(source_maps[0]), prefetch_map(source_maps[1]), prefetch_map(weight_maps[0]);
  }
  __device__ __forceinline__ int k_steps(const Tile&) const { return num_steps; }
  __device__ __forceinline__ Boxes x_boxes(const Tile& tile) const {
    return {&source_maps[second_source >> tile.shard() & 1],
            shards[tile.shard()].source_row + tile.top};
  }
  __device__ __forceinline__ Boxes weight_boxes(const Tile& tile) const {
    return {&weight_maps[tile.weight()], tile.left};
  }
  __device__ __forceinline__ RowScales x_scales(const Tile& tile) const {
    const ShardEntry& entry = shards[tile.shard()];
    return {entry.scales, entry.scale_row_stride, entry.scale_col_stride, tile.top, entry.rows};
  }
  __device__ __forceinline__ const Scales& weight_scales(const Tile& tile) const {
    return weights[tile.weight()].scales;
  }

  // Where one of a tile's rows goes in the output. Negative past the shard's end.
  __device__ __forceinline__ int out_row(const Tile& tile, int row) const {
    const ShardEntry& entry = shards[tile.shard()];
    row += tile.top;
    if (row < entry.segment_rows) return entry.out_row + row;
    if (row >= entry.rows) return -1;
    return entry.out_row + row + row / entry.segment_rows * (segment_period - entry.segment_rows);
  }

  // The claim has waited for the tile's shard. `seen` has a bit for each shard.
  __device__ __forceinline__ void acquire(const Tile& tile, uint32_t& seen) const {
    if (seen >> tile.shard() & 1) return;
    if (!seen) wait_for_prerequisites();
    seen |= 1u << tile.shard();
    if (const uint32_t* flag = shards[tile.shard()].wait) {
      load_acquire(*flag);
      ptx::fence_proxy_async();  // TMA reads through another proxy than the flag was.
    }
  }

  __device__ Tile nth_tile(int n, int tile_n, int block) const;
  __device__ void claim_tiles(int tile_n, Barriers<Tile>& barriers) const;
  __device__ void signal_tiles(Barriers<Tile>& barriers) const;
};
static_assert(sizeof(ShardTable) <= 4096, "older drivers take no more");

// Defined once for each mode, in files of their own, so that they compile side by side.
// `shape` is an entry of kTileShapes.
template <Mode kMode>
void launch_mode(const ShardTable& table, const TileShape& shape, cudaStream_t stream);

// One block's part of the cluster's n-th tile. If the row tiles are odd in number, the last block's
// lies past its shard's end.
__device__ __forceinline__ ShardTable::Tile ShardTable::nth_tile(int n, int tile_n,
                                                                 int block) const {
  if (n >= num_tiles) return Tile::none();
  const int halves = n - whole_tiles;
  if (halves >= 0) n = whole_tiles + halves / 2;
  int band = 0, start = 0;
  while (n >= band_ends[band] * col_tiles) start = band_ends[band++];
  const auto [pair, col] =
      StripPlace(n - start * col_tiles, band_ends[band] - start, col_tiles, band);
  const int row = (start + pair) * kClusterSize + block;

  int shard = 0, weight = 0, first_row = 0, first_col = 0;
  while (shard + 1 < num_shards && row >= shards[shard].end_tile) {
    first_row = shards[shard++].end_tile;
  }
  while (col >= weights[weight].end_tile) first_col = weights[weight++].end_tile;
  const int left = (col - first_col) * tile_n + (halves > 0 && halves % 2 ? tile_n / 2 : 0);
  Tile tile{(row - first_row) * kTileM, left, 0, Tile::pack(shard, weight, halves >= 0)};
  tile.out_top = out_rows(*this, tile, 0, kTileM);
  return tile;
}

// Tiles come from the buffer's counter, since other kernels may hold some of the SMs; without a
// buffer the clusters take them in turn.
// If a tile's shard is late, that tile and all later ones are left to the completion.
__device__ __forceinline__ void ShardTable::claim_tiles(int tile_n,
                                                        Barriers<Tile>& barriers) const {
  const int lane = threadIdx.x % 32, num_clusters = gridDim.x / kClusterSize;
  if (state) wait_for_prerequisites();
  const int count = attempt.completes() ? __ldcg(attempt.unfinished) : num_tiles;
  const auto claim = [&]() -> int {
    const int claimed = lane ? 0 : atomicInc(&state->next_tile, count + num_clusters - 1);
    return num_tiles - count + __shfl_sync(~0u, claimed, 0);
  };
  uint32_t seen = 0;  // A bit for each shard.
  const auto arrives = [&](int shard) {
    const uint32_t* flag = shards[shard].wait;
    const bool is_known = lane >= kClusterSize || !flag || seen >> shard & 1;
    seen |= 1u << shard;
    return __all_sync(~0u, is_known || wait_briefly(*flag, attempt.patience_ns));
  };
  for (TileCursor<Tile> cursor;; ++cursor.count) {
    const int n = state ? claim() : cursor.count * num_clusters + blockIdx.x / kClusterSize;
    Tile tile = nth_tile(n, tile_n, lane % kClusterSize);
    if (attempt.patience_ns && tile && !arrives(tile.shard())) {
      if (lane == 0) atomicMax(attempt.unfinished, num_tiles - n);
      while (claim() < num_tiles) {  // The counter wraps only after all claims.
      }
      tile = Tile::none();
    }
    if (!cursor.hand_out(tile, barriers)) return;
  }
}

// One warp. It takes the fences, which would stall the consumer warps.
__device__ __forceinline__ void ShardTable::signal_tiles(Barriers<Tile>& barriers) const {
  wait_for_prerequisites();
  for (TileCursor<Tile> cursor;; ++cursor.count) {
    const Tile tile = cursor.await(barriers);
    if (!tile) return;
    sleep_on_barrier(barriers.stored[cursor.slot()], cursor.parity());
    const ShardEntry& shard = shards[tile.shard()];
    if (elect_one()) {
      if (uint32_t* flag = shard.signal; flag && tile.top < shard.rows) {
        const uint32_t last_of_shard = (shard.rows + kTileM - 1) / kTileM * col_tiles - 1;
        ptx::fence_proxy_async();
        __threadfence();
        uint32_t* tiles_done = &state->tiles_done[tile.shard()];
        if (atomicInc(tiles_done, last_of_shard) == last_of_shard) {
          __threadfence_system();
          store_relaxed(*flag, 1);
        }
      }
      *static_cast<volatile uint32_t*>(&barriers.num_signalled) = cursor.count + 1;
    }
    __syncwarp();
  }
}

}  // namespace fp8overlap::sm90
