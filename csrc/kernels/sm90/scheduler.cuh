// The order of the persistent kernel's tiles: who takes which, when a tile may start, and when a
// shard of them is complete.
#pragma once

#include "kernels/attempt.cuh"
#include "kernels/sm90/config.cuh"

namespace fp8overlap::sm90 {

// Pairs of row tiles that walk the weight together; their rows stay in L2 meanwhile.
#define kStripPairs params.strip
constexpr uint64_t kNoTile = ~uint64_t{0};

// The n-th tile of a cluster's size: its pair of row tiles, and above that its column tile.
__device__ __forceinline__ uint64_t nth_tile(const PersistentParams& params, int n) {
  if (n >= params.num_tiles) return kNoTile;
  int band = 0, start = 0;
  while (n >= params.band_ends[band] * params.col_tiles) start = params.band_ends[band++];
  n -= start * params.col_tiles;
  const int strip = n / (kStripPairs * params.col_tiles);
  n -= strip * kStripPairs * params.col_tiles;
  start += strip * kStripPairs;
  const int height = min(kStripPairs, params.band_ends[band] - start);
  // Back and forth, so that each strip starts on the columns that are still in L2.
  const int col = (band + strip) % 2 ? params.col_tiles - 1 - n / height : n / height;
  return static_cast<uint64_t>(col) << 32 | (start + n % height);
}

// One block's half of such a tile. If the row tiles are odd in number, the last block has none.
struct Tile {
  int shard;  // In the table.
  int top;    // Within the shard.
  int weight;
  int left;

  Tile() = default;
  __device__ __forceinline__ Tile(const PersistentParams& params, uint64_t code, int tile_n,
                                  int block = blockIdx.x % kClusterSize) {
    const int row_tile = static_cast<int>(code) * kClusterSize + block;
    const int col_tile = code >> 32;
    int first = 0;
    for (shard = 0; shard + 1 < params.num_shards && row_tile >= params.shards[shard].end_tile;) {
      first = params.shards[shard++].end_tile;
    }
    top = (row_tile - first) * kTileM;
    first = 0;
    for (weight = 0; col_tile >= params.weights[weight].end_tile; ++weight) {
      first = params.weights[weight].end_tile;
    }
    left = (col_tile - first) * tile_n;
  }

  __device__ __forceinline__ bool exists(const PersistentParams& params) const {
    return top < params.shards[shard].rows;
  }

  // The scale of one of the tile's rows. Rows past the shard's end are computed but never stored;
  // they borrow the last row's scale.
  __device__ __forceinline__ const float* row_scale(const PersistentParams& params, int row) const {
    const ShardEntry& entry = params.shards[shard];
    return entry.scales + int64_t{min(top + row, entry.rows - 1)} * entry.scale_row_stride;
  }
};

// A warp's place in the sequence of its block's tiles.
struct TileCursor {
  uint32_t count = 0;

  __device__ __forceinline__ int slot() const { return count % kRingLength; }
  __device__ __forceinline__ uint32_t parity() const { return count / kRingLength % 2; }
  __device__ __forceinline__ uint64_t await(Barriers& barriers) const {
    wait_barrier(barriers.claimed[slot()], parity());
    return *static_cast<volatile uint64_t*>(&barriers.tiles[slot()]);
  }
};

// Whether both blocks' shards arrive within an attempt's patience. `seen` has a bit for each shard.
__device__ __forceinline__ bool await_shards(const PersistentParams& params, uint64_t code,
                                             uint32_t& seen) {
#pragma unroll 1
  for (int block = 0; block < kClusterSize; ++block) {
    const int shard = Tile(params, code, 0, block).shard;
    const uint32_t* flag = params.shards[shard].wait;
    if (!flag || seen >> shard & 1) continue;
    if (!wait_briefly(*flag, params.attempt.patience_ns)) return false;
    seen |= 1u << shard;
  }
  return true;
}

// One thread of the cluster. It claims each tile just early enough that the loads never wait for
// it. Tiles come from the buffer's counter, since other kernels may hold some of the SMs; without a
// buffer the clusters take them in turn.
// If a tile's shard is late, that tile and all later ones are left to the completion.
__device__ __forceinline__ void claim_tiles(const PersistentParams& params, Barriers& barriers) {
  const Attempt& attempt = params.attempt;
  const int num_clusters = gridDim.x / kClusterSize;
  if (params.state) wait_for_prerequisites();
  const int count = attempt.completes() ? __ldcg(attempt.unfinished) : params.num_tiles;
  const auto claim = [&]() -> int {
    return params.num_tiles - count + atomicInc(&params.state->next_tile, count + num_clusters - 1);
  };
  const auto in_block = [](uint64_t& word, int block) {
    return static_cast<uint64_t*>(__cluster_map_shared_rank(&word, block));
  };
  uint32_t seen = 0;
  for (TileCursor cursor;; ++cursor.count) {
    const int tile =
        params.state ? claim() : cursor.count * num_clusters + blockIdx.x / kClusterSize;
    uint64_t code = nth_tile(params, tile);
    if (attempt.patience_ns && code != kNoTile && !await_shards(params, code, seen)) {
      atomicMax(attempt.unfinished, params.num_tiles - tile);
      while (claim() < params.num_tiles) {  // The counter wraps only after all claims.
      }
      code = kNoTile;
    }
#pragma unroll
    for (int block = 0; block < kClusterSize; ++block) {
      ptx::st_async(in_block(barriers.tiles[cursor.slot()], block), code,
                    in_block(barriers.claimed[cursor.slot()], block));
    }
    if (code == kNoTile) return;
    wait_barrier(barriers.running_out, cursor.count % 2);
  }
}

// One thread. It takes the fences, which would stall the consumer warps.
__device__ __forceinline__ void signal_shards(const PersistentParams& params, Barriers& barriers) {
  wait_for_prerequisites();
  for (TileCursor cursor;; ++cursor.count) {
    const uint64_t code = cursor.await(barriers);
    if (code == kNoTile) return;
    const Tile tile(params, code, 0);
    wait_barrier(barriers.stored[cursor.slot()], cursor.parity());
    const ShardEntry& shard = params.shards[tile.shard];
    if (uint32_t* flag = shard.signal; flag && tile.exists(params)) {
      const uint32_t last_of_shard = (shard.rows + kTileM - 1) / kTileM * params.col_tiles - 1;
      ptx::fence_proxy_async();
      __threadfence();
      uint32_t* tiles_done = &params.state->tiles_done[tile.shard];
      if (atomicInc(tiles_done, last_of_shard) == last_of_shard) {
        __threadfence_system();
        store_relaxed(*flag, 1);
      }
    }
    *static_cast<volatile uint32_t*>(&barriers.num_signalled) = cursor.count + 1;
  }
}

}  // namespace fp8overlap::sm90
