// What follows from a tile's shape at compile time: the warps' shares of it, and the layout of
// shared memory.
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

template <typename Tile>
struct alignas(16) Barriers {
  Tile tiles[kRingLength];
  uint64_t loaded[kMaxStages];
  uint64_t consumed[kMaxStages];     // Each warp of the cluster has multiplied the operands.
  uint64_t scales_read[kMaxStages];  // Each thread of the block has read the block scales.
  uint64_t claimed[kRingLength];
  uint64_t stored[kRingLength];
  uint64_t running_out;  // The loads are near the end of a tile.
  uint64_t issued[2];    // In ping-pong: a warpgroup is near its tile's end.
  uint32_t num_signalled;
};

// With `kIsWide` the operands are 16-bit and have no scales. The tensor cores add those in FP32.
template <typename TableType, Mode kSums, int kN, bool kIsWide = false>
struct Config {
  using Table = TableType;
  using Tile = typename Table::Tile;
  using Barriers = sm90::Barriers<Tile>;
  static constexpr Mode kMode = kSums;
  static constexpr int kTileN = kN;
  static constexpr bool kWide = kIsWide;
  static constexpr bool kHalves = has_halves(kTileN);
  static constexpr bool kBlockwise = kMode >= Mode::kBlock;
  // The two warpgroups take whole tiles in turn, so that one stores while the other multiplies.
  // That needs the registers for a whole tile. Otherwise each takes half of every tile's rows.
  static constexpr bool kPingPong = kMode == Mode::kFast && kTileN < 256;
  // Promotion needs a second set of sums. For the widest tile only half a set fits the registers.
  static constexpr int kPartN = kHalves ? kTileN / 2 : kTileN;
  // Whether the warpgroups queue their parts strictly in turn. With two parts a stage that is
  // slower.
  static constexpr bool kOrdered = kMode != Mode::kFast && kPartN == kTileN;

  // A warpgroup multiplies this many slabs of 64 rows.
  static constexpr int kSlabs = kPingPong ? 2 : 1;
  static constexpr int kWarpsATile = kConsumerWarps / kSlabs;
  // A tile starts on a multiple of kTileN, so a run of this many columns has one block scale.
  static constexpr int kScaleRun = kMode == Mode::kBlockRows ? 1
                                   : kTileN % kBlock         ? chunk_cols(kTileN)
                                                             : kBlock;

  struct Stage {
    char x[kTileM * kTileK];
    char weight[kTileN * kTileK];
  };
  struct alignas(16) StageScales {
    float rows[kBlockwise ? kTileM : 1];
    float cols[kBlockwise ? kTileN / kScaleRun : 1];
  };
  using Staging = char[kConsumerWarps][kWarpRows * kTileN * 2];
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
