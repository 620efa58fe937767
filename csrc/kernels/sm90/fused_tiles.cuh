// The order of the fused kernel's tiles, and how they and the stages pass between its warps.
#pragma once

#include "kernels/sm90/fused_params.h"
#include "kernels/sm90/instructions.cuh"

namespace fp8overlap::sm90 {

// Pairs of row tiles that walk the weight together; their rows stay in L2 meanwhile.
constexpr int kStripPairs = 8;
constexpr uint64_t kNoTile = ~uint64_t{0};

// The n-th tile of a cluster's size: its pair of row tiles, and above that its column tile.
__device__ __forceinline__ uint64_t nth_tile(const FusedParams& params, int n) {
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
  __device__ __forceinline__ Tile(const FusedParams& params, uint64_t code, int tile_n,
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

  __device__ __forceinline__ bool exists(const FusedParams& params) const {
    return top < params.shards[shard].rows;
  }

  // The scale of one of the tile's rows. Rows past the shard's end are computed but never stored;
  // they borrow the last row's scale.
  __device__ __forceinline__ const float* row_scale(const FusedParams& params, int row) const {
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

// A warp's place in the pipeline of stages.
struct StageCursor {
  int index = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ void advance(int num_stages) {
    if (++index == num_stages) index = 0, parity ^= 1;
  }
};

struct SharedMemory {
  char* base;

  __device__ __forceinline__ Barriers& barriers() const {
    return *reinterpret_cast<Barriers*>(base);
  }
  __device__ __forceinline__ StageScales& scales(int stage) const {
    return reinterpret_cast<StageScales*>(base + sizeof(Barriers))[stage];
  }
  // The rows of x, then those of the weight. The chunks start where a further stage would.
  __device__ __forceinline__ char* stage(const FusedParams& params, int tile_n, int index) const {
    return base + params.stages_offset + index * stage_bytes(tile_n);
  }
};

// A tile starts on a multiple of its tile_n, so a run of this many columns has one block scale.
FO_ANYWHERE constexpr int scale_run(int tile_n) {
  return tile_n % kBlock ? chunk_cols(tile_n) : kBlock;
}

}  // namespace fp8overlap::sm90
