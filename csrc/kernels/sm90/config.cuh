// What follows from an entry of kTileShapes at compile time: the warps' shares of a tile, and the
// layout of shared memory.
#pragma once

#include <algorithm>

#include "kernels/sm90/instructions.cuh"
#include "kernels/sm90/params.h"

namespace fp8overlap::sm90 {

constexpr int kMaxStages = 8;
constexpr int kConsumerWarps = 8;
constexpr int kThreads = 128 + 32 * kConsumerWarps;
// The stages keep a cluster's warps within kMaxStages + 3 tiles of each other, and the signalling
// warp within kMaxSignalLag more. So a ring of this length needs no handshake of its own.
constexpr int kRingLength = 16;
constexpr int kMaxSignalLag = 4;

struct alignas(16) Barriers {
  uint64_t loaded[kMaxStages];
  uint64_t consumed[kMaxStages];
  uint64_t claimed[kRingLength];
  uint64_t stored[kRingLength];
  uint64_t tiles[kRingLength];
  uint64_t running_out;  // The loads are near the end of a tile.
  uint64_t issued[2];    // In ping-pong: a warpgroup has started its tile's last product.
  uint32_t num_signalled;
};

template <int kIndex>
struct Config {
  static constexpr Mode kMode = kTileShapes[kIndex].mode;
  static constexpr int kTileN = kTileShapes[kIndex].n;
  static constexpr bool kPingPong = kTileShapes[kIndex].ping_pong;
  static constexpr bool kBlockwise = kMode >= Mode::kBlock;
  static_assert(!kPingPong || kMode == Mode::kFast, "promotion needs a second warpgroup at work");

  // A warpgroup multiplies this many slabs of 64 rows.
  static constexpr int kSlabs = kPingPong ? 2 : 1;
  static constexpr int kWarpsATile = kConsumerWarps / kSlabs;
  // A tile starts on a multiple of kTileN, so a run of this many columns has one block scale.
  static constexpr int kScaleRun = kMode == Mode::kBlockRows ? 1
                                   : kTileN % kBlock         ? chunk_cols(kTileN)
                                                             : kBlock;
  // A warp stages this many columns of 16-bit output at a time.
  static constexpr int kStagedCols = kTileN / kTileShapes[kIndex].rounds;

  struct Stage {
    char x[kTileM * kTileK];
    char weight[kTileN * kTileK];
  };
  struct alignas(16) StageScales {
    float rows[kBlockwise ? kTileM : 1];
    float cols[kBlockwise ? kTileN / kScaleRun : 1];
  };
  using Staging = char[kConsumerWarps][kWarpRows * kStagedCols * 2];
  static constexpr int kStages =
      std::min<int>(kMaxStages, (kSharedBytes - sizeof(Barriers) - sizeof(Staging)) /
                                    (sizeof(Stage) + sizeof(StageScales)));

  // The stages and each warp's staging start on 1024 bytes, as their swizzle needs.
  struct Shared {
    Stage stages[kStages];
    Staging staging;
    StageScales scales[kStages];
    Barriers barriers;
  };
};

}  // namespace fp8overlap::sm90
