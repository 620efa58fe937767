// What the fused kernel's launcher tells it, and the layout of its shared memory.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "host/steps.h"
#include "kernels/peers.h"

namespace fp8overlap::sm90 {

constexpr int kTileM = 128;
constexpr int kTileK = 128;  // One stage, in FP8 values.
constexpr int kClusterSize = 2;
constexpr int kNumSources = 2;  // A gather's own shard may lie apart from the others.
constexpr int kMaxStages = 8;
constexpr int kConsumerWarps = 8;
constexpr int kWarpRows = kTileM / kConsumerWarps;
constexpr int kThreads = 128 + 32 * kConsumerWarps;
// The stages keep a cluster's warps within kMaxStages + 2 tiles of each other, and the signalling
// warp within kMaxSignalLag more. So a ring of this length needs no handshake of its own.
constexpr int kRingLength = 16;
constexpr int kMaxSignalLag = 4;
constexpr int kClaimLeadSteps = 4;

enum class Mode { kFast, kPromoted, kBlock };

// The output leaves through shared memory in chunks of this many columns.
FO_ANYWHERE constexpr int chunk_cols(int tile_n) { return tile_n % 64 ? 32 : 64; }
FO_ANYWHERE constexpr int chunk_bytes(int tile_n) { return kWarpRows * chunk_cols(tile_n) * 2; }
FO_ANYWHERE constexpr int stage_bytes(int tile_n) { return (kTileM + tile_n) * kTileK; }

struct StageScales {
  float rows[kTileM];
  float cols[8];  // One for each run of columns that cannot straddle a block.
};

// The start of shared memory. With block scales a StageScales for each stage follows; then, on
// 1024 bytes, the stages and each warp's chunks.
struct alignas(16) Barriers {
  uint64_t loaded[kMaxStages];
  uint64_t consumed[kMaxStages];
  uint64_t claimed[kRingLength];
  uint64_t stored[kRingLength];
  uint64_t tiles[kRingLength];
  uint64_t running_out;  // The loads are near the end of a tile.
  uint32_t num_signalled;
};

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
  // FusedParams::segment_period further on.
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

struct FusedParams {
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
  ShardEntry shards[kMaxRanks];
  int band_ends[kMaxRanks];  // In pairs of row tiles.
  uint32_t second_source;    // A bit for each shard that lies in the second source map.
  int num_shards, segment_period;
  int col_tiles, num_tiles, k_steps;
  int num_stages, stages_offset, chunks_per_warp;
  Type x_type, weight_type, out_type;
  bool has_signals;
  Attempt attempt;
  DeviceState* state;
};
static_assert(sizeof(FusedParams) <= 4096, "older drivers take no more");

// Defined once for each mode, in files of their own, so that they compile side by side.
template <Mode kMode>
void launch_mode(const FusedParams& params, int tile_n, int num_clusters, int shared_bytes,
                 cudaStream_t stream);

}  // namespace fp8overlap::sm90
