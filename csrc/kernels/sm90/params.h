// What the persistent kernel's launcher tells it.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "host/steps.h"
#include "host/tiles.h"
#include "kernels/peers.h"

namespace fp8overlap::sm90 {

constexpr int kTileM = 128;
constexpr int kTileK = 128;  // One stage, in FP8 values.
constexpr int kWarpRows = 16;
constexpr int kClusterSize = 2;
constexpr int kNumSources = 2;  // A gather's own shard may lie apart from the others.

// A warp's 16-bit output leaves through shared memory in chunks of this many columns.
FO_ANYWHERE constexpr int chunk_cols(int tile_n) { return tile_n % 64 ? 32 : 64; }

// A block loads its share of the weight's rows in boxes of this many.
FO_ANYWHERE constexpr int weight_box_rows(int tile_n) {
  return tile_n / kClusterSize / (has_halves(tile_n) ? 2 : 1);
}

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
  // PersistentParams::segment_period further on.
  int out_row, segment_rows;
  // If it leaves in FP8: the offset of its scales from the wire's start, in units of 16 bytes. They
  // are column-major. Otherwise negative.
  int wire_scales;
};

// A matrix that tiles are stored to.
struct Output {
  char* data;
  int64_t row_bytes;
};

struct PersistentParams {
  struct Weight {
    Scales scales;
    Output out;
    const char* bias;
    int n;
    int end_tile;  // The column tiles of this weight and of those before it.
  };
  CUtensorMap source_maps[kNumSources], weight_maps[kMaxFusedWeights], out_maps[kMaxFusedWeights];
  CUtensorMap wire_map;
  Weight weights[kMaxFusedWeights];
  Output wire;
  int num_shards, segment_period;
  int col_tiles, k_steps;
  int num_tiles, whole_tiles;  // Those after the whole ones are halves.
  int store_interval;          // Steps from one of a warp's stores to the next.
  uint32_t second_source;      // A bit for each shard that lies in the second source map.
  Type x_type, weight_type, out_type;
  bool accumulate, has_addends, has_signals;
  bool evicts_first;  // The output is too large to stay in L2, and should leave that to the
                      // operands.
  Attempt attempt;
  DeviceState* state;        // Null without a buffer.
  int band_ends[kMaxRanks];  // In pairs of row tiles.
  ShardEntry shards[kMaxRanks];
};
static_assert(sizeof(PersistentParams) <= 4096, "older drivers take no more");

// Defined once for each mode, in files of their own, so that they compile side by side.
// `shape` is an entry of kTileShapes.
template <Mode kMode>
void launch_mode(const PersistentParams& params, const TileShape& shape, cudaStream_t stream);

}  // namespace fp8overlap::sm90
