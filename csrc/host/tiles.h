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
  // The two warpgroups take whole tiles in turn, so that one stores while the other multiplies.
  // Otherwise each takes half of every tile.
  bool ping_pong;
  // Microseconds on an H100: for each 128 of K, and for the end of a tile.
  float step_us, end_us;
  int rounds = 1;
};

inline constexpr TileShape kTileShapes[] = {
    {Mode::kFast, 256, false, 0.67, 1.9, 2},     {Mode::kFast, 256, false, 0.67, 1.9},
    {Mode::kFast, 192, false, 0.51, 1.5},        {Mode::kFast, 192, true, 0.51, 1.5},
    {Mode::kFast, 160, false, 0.44, 1.4},        {Mode::kFast, 160, true, 0.44, 1.4},
    {Mode::kFast, 128, false, 0.355, 1.2},       {Mode::kFast, 128, true, 0.355, 1.2},
    {Mode::kFast, 96, true, 0.32, 1.0},          {Mode::kFast, 64, true, 0.285, 0.8},
    {Mode::kPromoted, 256, false, 0.73, 1.9, 2}, {Mode::kPromoted, 256, false, 0.73, 1.9},
    {Mode::kPromoted, 192, false, 0.54, 1.5},    {Mode::kPromoted, 160, false, 0.48, 1.4},
    {Mode::kPromoted, 128, false, 0.40, 1.2},    {Mode::kPromoted, 96, false, 0.33, 1.0},
    {Mode::kPromoted, 64, false, 0.29, 0.8},     {Mode::kBlock, 256, false, 0.77, 1.9, 2},
    {Mode::kBlock, 256, false, 0.77, 1.9},       {Mode::kBlock, 192, false, 0.61, 1.5},
    {Mode::kBlock, 160, false, 0.52, 1.4},       {Mode::kBlock, 128, false, 0.42, 1.2},
    {Mode::kBlock, 96, false, 0.375, 1.0},       {Mode::kBlock, 64, false, 0.305, 0.8},
    {Mode::kBlockRows, 256, false, 0.9, 1.9},    {Mode::kBlockRows, 192, false, 0.7, 1.5},
    {Mode::kBlockRows, 128, false, 0.5, 1.2},
};

inline const TileShape& tile_shape(Mode mode, int n) {
  for (const TileShape& shape : kTileShapes) {
    if (shape.mode == mode && shape.n == n) return shape;
  }
  throw std::logic_error("the persistent kernel has no such tile");
}

}  // namespace fp8overlap::sm90
