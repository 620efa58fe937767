// The tiles that the persistent Hopper kernel is compiled for. The build, `gemm`'s choice of a
// kernel and the planners' time model (_schedule/costs.py) all read this one table.
#pragma once

#include <stdexcept>

#include "host/matrix.h"

namespace fp8overlap::sm90 {

// How products are summed. All but kFast add each 128 of K to a sum in FP32. The block modes scale
// it first, for 1x128 scales of x and for 128x128 (kBlock) or 1x128 (kBlockRows) of the weight.
enum class Mode { kFast, kPromoted, kBlock, kBlockRows };
constexpr const char* kModeNames[] = {"fast", "promoted", "block", "block_rows"};

constexpr Mode mode_of(Scaling weight, bool fast_accum) {
  if (weight == Scaling::k128x128) return Mode::kBlock;
  if (weight == Scaling::k1x128) return Mode::kBlockRows;
  return fast_accum ? Mode::kFast : Mode::kPromoted;
}

// A tile of 128 rows by `n` columns.
struct TileShape {
  Mode mode;
  int n;
  // Microseconds on an H100: for each 128 of K, and for the end of a tile.
  float step_us, end_us;
};

inline constexpr TileShape kTileShapes[] = {
    {Mode::kFast, 256, 0.68, 1.3},       {Mode::kFast, 192, 0.512, 0.95},
    {Mode::kFast, 160, 0.43, 0.8},       {Mode::kFast, 128, 0.39, 0.5},
    {Mode::kFast, 96, 0.32, 0.5},        {Mode::kFast, 64, 0.27, 0.5},
    {Mode::kPromoted, 256, 0.70, 1.5},   {Mode::kPromoted, 192, 0.52, 1.2},
    {Mode::kPromoted, 160, 0.445, 1.0},  {Mode::kPromoted, 128, 0.39, 0.8},
    {Mode::kPromoted, 96, 0.32, 0.7},    {Mode::kPromoted, 64, 0.27, 0.6},
    {Mode::kBlock, 256, 0.73, 1.3},      {Mode::kBlock, 192, 0.555, 1.0},
    {Mode::kBlock, 160, 0.50, 0.8},      {Mode::kBlock, 128, 0.42, 0.6},
    {Mode::kBlock, 96, 0.35, 0.6},       {Mode::kBlock, 64, 0.29, 0.6},
    {Mode::kBlockRows, 256, 1.0, 1.5},   {Mode::kBlockRows, 192, 0.75, 1.1},
    {Mode::kBlockRows, 128, 0.555, 0.8},
};

FO_ANYWHERE constexpr bool has_halves(int tile_n) { return tile_n == 256; }

// How many of that many tiles run as two halves: a last wave that would leave half of the clusters
// idle. Such a wave takes kHalfWave of a whole one's time.
constexpr int64_t num_halved(int tile_n, int64_t tiles, int64_t clusters) {
  return has_halves(tile_n) && 2 * (tiles % clusters) <= clusters ? tiles % clusters : 0;
}
constexpr double kHalfWave = 0.65;

inline const TileShape& tile_shape(Mode mode, int n) {
  for (const TileShape& shape : kTileShapes) {
    if (shape.mode == mode && shape.n == n) return shape;
  }
  throw std::logic_error("the persistent kernel has no such tile");
}

}  // namespace fp8overlap::sm90
