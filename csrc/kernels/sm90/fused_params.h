// What the fused kernel's launcher tells it, and the layout of its shared memory.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "kernels/peers.h"

namespace fp8overlap::sm90 {

constexpr int kTileM = 128;
constexpr int kTileK = 128;  // One stage, in FP8 values.
constexpr int kClusterSize = 2;
constexpr int kMaxWeights = 4;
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
FO_ANYWHERE constexpr int chunk_cols(int width) { return width % 64 ? 32 : 64; }
FO_ANYWHERE constexpr int chunk_bytes(int width) { return kWarpRows * chunk_cols(width) * 2; }
FO_ANYWHERE constexpr int stage_bytes(int width) { return (kTileM + width) * kTileK; }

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

struct FusedParams {
  struct Weight {
    CUtensorMap map, out_map;
    Scales scales;
    Matrix out;
    const char* bias;
    int end_tile;  // Column tiles of this weight and those before it.
  };
  CUtensorMap x_map, own_map, wire_map;
  Weight weights[kMaxWeights];
  Scales x_scales, own_scales, wire_scales;
  int64_t wire_stride;
  // By position in the order of shards.
  const uint32_t* waits[kMaxRanks];
  uint32_t* signals[kMaxRanks];
  int band_ends[kMaxRanks];  // In pairs of row tiles.
  uint8_t order[kMaxRanks];
  int num_shards, total_rows, shard_rows, segment_rows, row_tiles_per_shard;
  int col_tiles, num_tiles, k_steps;
  int num_stages, stages_offset, chunks_per_warp;
  Type x_type, weight_type;
  bool has_own, has_wire, has_signals;
  Peers peers;
};

// Defined once for each mode, in files of their own, so that they compile side by side.
template <Mode kMode>
void launch_mode(const FusedParams& params, int width, int num_clusters, int shared_bytes,
                 cudaStream_t stream);

}  // namespace fp8overlap::sm90
