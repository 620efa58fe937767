// What the persistent kernel's launchers tell it, whichever table its tiles come from.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "host/steps.h"
#include "host/tiles.h"

namespace fp8overlap::sm90 {

constexpr int kTileM = 128;
constexpr int kTileK = 128;  // One stage, in bytes.
constexpr int kWarpRows = 16;
constexpr int kClusterSize = 2;

// A warp's 16-bit output leaves through shared memory in chunks of this many columns.
FO_ANYWHERE constexpr int chunk_cols(int tile_n) { return tile_n % 64 ? 32 : 64; }

// A block loads its share of the weight's rows in boxes of this many.
FO_ANYWHERE constexpr int weight_box_rows(int tile_n) {
  return tile_n / kClusterSize / (has_halves(tile_n) ? 2 : 1);
}

// A matrix that tiles are stored to.
struct Output {
  char* data;
  int64_t row_bytes;
};

struct Weight {
  Scales scales;
  Output out;
  const char* bias;
  int n;
  int end_tile;  // The column tiles of this weight and of those before it.
};

template <int kMaxWeights>
struct Products {
  CUtensorMap weight_maps[kMaxWeights], out_maps[kMaxWeights];
  Weight weights[kMaxWeights];
  int col_tiles;
  int store_interval;  // Steps from one of a warp's stores to the next.
  Type x_type, weight_type, out_type;
  bool accumulate, has_addends;
  // The output is too large to stay in L2, and should leave that to the operands.
  bool evicts_first;
};

}  // namespace fp8overlap::sm90
