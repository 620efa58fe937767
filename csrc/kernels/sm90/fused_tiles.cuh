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

// One block's half of that. If the row tiles are odd in number, the last block has none.
struct Tile {
  int position;  // In the order of shards.
  int shard;
  int top;  // Within the shard.
  int weight;
  int left;
  bool exists;

  Tile() = default;
  __device__ __forceinline__ Tile(const FusedParams& params, uint64_t code, int width) {
    const int row_tile = static_cast<int>(code) * kClusterSize + blockIdx.x % kClusterSize;
    const int col_tile = code >> 32;
    position = row_tile / params.row_tiles_per_shard;
    top = (row_tile - position * params.row_tiles_per_shard) * kTileM;
    exists = position < params.num_shards;
    if (!exists) position = params.num_shards - 1;
    shard = params.order[position];
    int first = 0;
    for (weight = 0; col_tile >= params.weights[weight].end_tile; ++weight) {
      first = params.weights[weight].end_tile;
    }
    left = (col_tile - first) * width;
  }

  __device__ __forceinline__ bool is_own(const FusedParams& params) const {
    return params.has_own && position == 0;
  }

  // The scale of one of the tile's rows. Rows past the shard's end are computed but never stored;
  // they borrow the last row's scale.
  __device__ __forceinline__ const float* row_scale(const FusedParams& params, int row) const {
    row = min(top + row, params.shard_rows - 1);
    if (is_own(params)) return params.own_scales.at(row);
    return params.x_scales.at(min(shard * params.shard_rows + row, params.total_rows - 1));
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
  __device__ __forceinline__ char* stage(const FusedParams& params, int width, int index) const {
    return base + params.stages_offset + index * stage_bytes(width);
  }
};

// A tile starts on a multiple of its width, so a run of this many columns has one block scale.
FO_ANYWHERE constexpr int scale_run(int width) {
  return width % kBlock ? chunk_cols(width) : kBlock;
}

}  // namespace fp8overlap::sm90
