// The order of the persistent kernel's tiles: who takes which, when a tile may start, and when a
// shard of them is complete.
#pragma once

#include "kernels/attempt.cuh"
#include "kernels/sm90/config.cuh"

namespace fp8overlap::sm90 {

// Pairs of row tiles that walk the weight together; their rows stay in L2 meanwhile.
constexpr int kStripPairs = 8;

// Where a shard's row goes in the output. Negative past the shard's end.
__device__ __forceinline__ int out_row(const PersistentParams& params, int shard, int row) {
  const ShardEntry& entry = params.shards[shard];
  if (row < entry.segment_rows) return entry.out_row + row;
  if (row >= entry.rows) return -1;
  return entry.out_row + row +
         row / entry.segment_rows * (params.segment_period - entry.segment_rows);
}

// The same for `count` rows from `top` on. Negative unless they adjoin there.
__device__ __forceinline__ int out_rows(const PersistentParams& params, int shard, int top,
                                        int count) {
  const int first = out_row(params, shard, top);
  return out_row(params, shard, top + count - 1) == first + count - 1 ? first : -1;
}

// The scale of one of a tile's rows. Rows past the shard's end are computed but never stored; they
// borrow the last row's scale.
__device__ __forceinline__ const float* row_scale(const PersistentParams& params, const Tile& tile,
                                                  int row) {
  const ShardEntry& entry = params.shards[tile.shard()];
  return entry.scales + int64_t{min(tile.top + row, entry.rows - 1)} * entry.scale_row_stride;
}

// One block's part of the cluster's n-th tile. If the row tiles are odd in number, the last block's
// lies past its shard's end.
__device__ __forceinline__ Tile nth_tile(const PersistentParams& params, int n, int tile_n,
                                         int block) {
  if (n >= params.num_tiles) return Tile::none();
  const int halves = n - params.whole_tiles;
  if (halves >= 0) n = params.whole_tiles + halves / 2;
  int band = 0, start = 0;
  while (n >= params.band_ends[band] * params.col_tiles) start = params.band_ends[band++];
  n -= start * params.col_tiles;
  const int strip = n / (kStripPairs * params.col_tiles);
  n -= strip * kStripPairs * params.col_tiles;
  start += strip * kStripPairs;
  const int height = min(kStripPairs, params.band_ends[band] - start);
  // Back and forth, so that each strip starts on the columns that are still in L2.
  const int col = (band + strip) % 2 ? params.col_tiles - 1 - n / height : n / height;
  const int row = (start + n % height) * kClusterSize + block;

  int shard = 0, weight = 0, first_row = 0, first_col = 0;
  while (shard + 1 < params.num_shards && row >= params.shards[shard].end_tile) {
    first_row = params.shards[shard++].end_tile;
  }
  while (col >= params.weights[weight].end_tile) first_col = params.weights[weight++].end_tile;
  const int top = (row - first_row) * kTileM;
  const int left = (col - first_col) * tile_n + (halves > 0 && halves % 2 ? tile_n / 2 : 0);
  return {top, left, out_rows(params, shard, top, kTileM), Tile::pack(shard, weight, halves >= 0)};
}

// A warp's place in the sequence of its block's tiles.
struct TileCursor {
  uint32_t count = 0;

  __device__ __forceinline__ int slot() const { return count % kRingLength; }
  __device__ __forceinline__ uint32_t parity() const { return count / kRingLength % 2; }
  __device__ __forceinline__ Tile await(Barriers& barriers) const {
    sleep_on_barrier(barriers.claimed[slot()], parity());
    const Tile tile = barriers.tiles[slot()];
    return {uniform(tile.top), uniform(tile.left), uniform(tile.out_top), uniform(tile.packed)};
  }
};

// One warp of the cluster, with a lane for each block. It claims each tile just early enough that
// the loads never wait for it, and works out where it lies, which would cost the others much time.
// Tiles come from the buffer's counter, since other kernels may hold some of the SMs; without a
// buffer the clusters take them in turn.
// If a tile's shard is late, that tile and all later ones are left to the completion.
__device__ __forceinline__ void claim_tiles(const PersistentParams& params, int tile_n,
                                            Barriers& barriers) {
  const Attempt& attempt = params.attempt;
  const int lane = threadIdx.x % 32, num_clusters = gridDim.x / kClusterSize;
  if (params.state) wait_for_prerequisites();
  const int count = attempt.completes() ? __ldcg(attempt.unfinished) : params.num_tiles;
  const auto claim = [&]() -> int {
    const int claimed = lane ? 0 : atomicInc(&params.state->next_tile, count + num_clusters - 1);
    return params.num_tiles - count + __shfl_sync(~0u, claimed, 0);
  };
  uint32_t seen = 0;  // A bit for each shard.
  const auto arrives = [&](int shard) {
    const uint32_t* flag = params.shards[shard].wait;
    const bool is_known = lane >= kClusterSize || !flag || seen >> shard & 1;
    seen |= 1u << shard;
    return __all_sync(~0u, is_known || wait_briefly(*flag, attempt.patience_ns));
  };
  for (TileCursor cursor;; ++cursor.count) {
    const int n = params.state ? claim() : cursor.count * num_clusters + blockIdx.x / kClusterSize;
    Tile tile = nth_tile(params, n, tile_n, lane % kClusterSize);
    if (attempt.patience_ns && tile && !arrives(tile.shard())) {
      if (lane == 0) atomicMax(attempt.unfinished, params.num_tiles - n);
      while (claim() < params.num_tiles) {  // The counter wraps only after all claims.
      }
      tile = Tile::none();
    }
    if (cursor.count == 0) ptx::barrier_cluster_wait();
    if (lane < kClusterSize) {
      const int words[] = {tile.top, tile.left, tile.out_top, tile.packed};
      ptx::st_async(
          static_cast<int*>(__cluster_map_shared_rank(&barriers.tiles[cursor.slot()], lane)), words,
          static_cast<uint64_t*>(
              __cluster_map_shared_rank(&barriers.claimed[cursor.slot()], lane)));
    }
    if (!tile) return;
    sleep_on_barrier(barriers.running_out, cursor.count % 2);
  }
}

// One warp. It takes the fences, which would stall the consumer warps.
__device__ __forceinline__ void signal_shards(const PersistentParams& params, Barriers& barriers) {
  wait_for_prerequisites();
  for (TileCursor cursor;; ++cursor.count) {
    const Tile tile = cursor.await(barriers);
    if (!tile) return;
    sleep_on_barrier(barriers.stored[cursor.slot()], cursor.parity());
    const ShardEntry& shard = params.shards[tile.shard()];
    if (elect_one()) {
      if (uint32_t* flag = shard.signal; flag && tile.top < shard.rows) {
        const uint32_t last_of_shard = (shard.rows + kTileM - 1) / kTileM * params.col_tiles - 1;
        ptx::fence_proxy_async();
        __threadfence();
        uint32_t* tiles_done = &params.state->tiles_done[tile.shard()];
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
