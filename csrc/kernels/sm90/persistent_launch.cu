// Turns a FusedGemm or a Gemm step into the persistent kernel's parameters.
#include <algorithm>
#include <stdexcept>

#include "cuda/context.h"
#include "cuda/runtime.h"
#include "kernels/sm90/gemm.h"
#include "kernels/sm90/shard_table.cuh"
#include "kernels/sm90/tensor_map.h"

namespace fp8overlap {
namespace {

using namespace sm90;

void require(bool condition, const char* rule) {
  if (!condition) throw std::logic_error(std::string("the persistent kernel needs ") + rule);
}

// The smallest matrix of which several others are rows. One tensor map then serves them all.
struct Cover {
  Matrix whole;

  // False if the part is no rows of the same matrix.
  bool add(const Matrix& part) {
    if (!whole) whole = part;
    if (part.region != whole.region || part.rank != whole.rank ||
        part.row_stride != whole.row_stride || (part.data - whole.data) % whole.leading_bytes()) {
      return false;
    }
    const int64_t start = std::min<int64_t>(row_of(part), 0);
    whole = whole.take_rows(start, std::max(row_of(part) + part.rows, whole.rows) - start);
    return true;
  }
  int64_t row_of(const Matrix& part) const {
    return (part.data - whole.data) / whole.leading_bytes();
  }
};

void describe_sources(const steps::FusedGemm& step, ShardTable& params) {
  Cover covers[kNumSources];
  for (int index = 0; index < params.num_shards; ++index) {
    const Matrix& source = step.shards[index].source.data;
    if (covers[0].add(source)) continue;
    require(covers[1].add(source), "sources that are rows of two matrices");
    params.second_source |= 1u << index;
  }
  params.source_maps[0] = tensor_map(covers[0].whole, kTileM, kTileK);
  params.source_maps[1] =
      params.second_source ? tensor_map(covers[1].whole, kTileM, kTileK) : params.source_maps[0];
  int row_tiles = 0;
  for (int index = 0; index < params.num_shards; ++index) {
    const auto& [source, scales] = step.shards[index].source;
    require(std::max(scales.row_stride, scales.col_stride) <= INT32_MAX, "closer scales");
    ShardEntry& entry = params.shards[index];
    entry.rows = source.rows;
    entry.end_tile = row_tiles += ceil_div(source.rows, kTileM);
    entry.source_row = covers[params.second_source >> index & 1].row_of(source);
    entry.scales = scales.data;
    entry.scale_row_stride = scales.scaling == Scaling::kTensor ? 0 : scales.row_stride;
    entry.scale_col_stride = scales.col_stride;
  }
  params.x_type = covers[0].whole.type;
  params.num_steps = ceil_div(covers[0].whole.cols, kTileK);
}

void describe_weights(const steps::FusedGemm& step, ShardTable& params) {
  const int tile_n = step.tiling.tile_n;
  for (size_t index = 0; index < step.weights.size(); ++index) {
    const auto& [data, scales] = step.weights[index];
    params.weight_maps[index] = tensor_map(data, weight_box_rows(tile_n), kTileK);
    Weight& weight = params.weights[index];
    weight.scales = scales;
    weight.bias = step.biases.at(index).data;
    params.has_addends |= weight.bias != nullptr;
    weight.n = data.rows;
    weight.end_tile = params.col_tiles += ceil_div(data.rows, tile_n);
  }
  params.weight_type = step.weights.front().data.type;
}

// One weight's output, and for the first weight the FP8 wire.
void describe_destinations(const steps::FusedGemm& step, size_t weight, ShardTable& params) {
  const int tile_n = step.tiling.tile_n;
  Cover out, wire;
  for (const steps::Shard& shard : step.shards) {
    const auto& [first, repeats, period] = shard.destinations.at(weight);
    const Matrix extent = first.take_rows(0, (repeats - 1) * period + first.rows);
    require((shard.scales ? wire : out).add(extent), "destinations that are rows of one matrix");
    if (repeats > 1) params.segment_period = period;
  }
  for (int index = 0; index < params.num_shards; ++index) {
    const steps::Shard& shard = step.shards[index];
    const Matrix& first = shard.destinations[weight].first;
    ShardEntry& entry = params.shards[index];
    const int row = (shard.scales ? wire : out).row_of(first);
    require(weight == 0 || (row == entry.out_row && !shard.scales), "outputs of one layout");
    entry.out_row = row;
    entry.segment_rows = first.rows;
    entry.wire_scales = shard.scales ? (shard.scales.data - wire.whole.data) / 16 : -1;
  }
  if (out.whole) {
    params.out_type = out.whole.type;
    params.evicts_first |=
        !params.has_signals &&
        out.whole.rows * out.whole.cols * size_of(out.whole.type) > current_device_info().l2_bytes;
    params.weights[weight].out = {out.whole.data, out.whole.leading_bytes()};
    if (params.out_type != Type::kFP32) {
      params.out_maps[weight] = tensor_map(out.whole, kWarpRows, chunk_cols(tile_n));
    }
  }
  if (wire.whole) {
    require(tile_n % kBlock == 0, "whole scale blocks in a tile for an FP8 destination");
    params.wire = {wire.whole.data, wire.whole.leading_bytes()};
    params.wire_map = tensor_map(wire.whole, kWarpRows, kBlock);
  }
}

void describe_order(const steps::FusedGemm& step, const Context& context, ShardTable& params) {
  for (int index = 0; index < params.num_shards; ++index) {
    ShardEntry& entry = params.shards[index];
    entry.wait = context.address_of(step.shards[index].wait);
    if (entry.wait) params.attempt = context.attempt(step.shards[index].wait, step.patience_us);
    entry.signal = context.address_of(step.shards[index].signal);
    params.has_signals |= entry.signal != nullptr;
  }
  int shards = 0, *end = params.band_ends;
  for (int band : step.tiling.bands) {
    shards += band;
    *end++ = ceil_div(params.shards[shards - 1].end_tile, kClusterSize);
  }
  const int tiles = end[-1] * params.col_tiles,
            clusters = current_device_info().num_sms / kClusterSize;
  // A shard's signal counts whole tiles.
  params.whole_tiles =
      tiles - (params.has_signals ? 0 : num_halved(step.tiling.tile_n, tiles, clusters));
  params.num_tiles = 2 * tiles - params.whole_tiles;
}

void launch_table(const steps::FusedGemm& step, const TileShape& shape, bool accumulate,
                  const Context& context) {
  require(step.weights.size() <= kMaxFusedWeights && step.shards.size() <= kMaxRanks,
          "a shorter table");
  ShardTable params{};
  params.state = context.peers().state;
  params.num_shards = step.shards.size();
  params.accumulate = params.has_addends = accumulate;
  describe_sources(step, params);
  describe_weights(step, params);
  describe_order(step, context, params);
  for (size_t weight = 0; weight < step.weights.size(); ++weight) {
    describe_destinations(step, weight, params);
  }
  params.store_interval = params.has_signals || params.num_steps < 8 ? 1 : 2;
  constexpr decltype(&launch_mode<Mode::kFast>) kLaunchers[] = {
      launch_mode<Mode::kFast>, launch_mode<Mode::kPromoted>, launch_mode<Mode::kBlock>,
      launch_mode<Mode::kBlockRows>};
  kLaunchers[static_cast<int>(shape.mode)](params, shape, context.stream);
}

}  // namespace

void steps::FusedGemm::queue(const Context& context) const {
  const Mode mode = mode_of(weights.at(0).scales.scaling, fast_accum);
  launch_table(*this, tile_shape(mode, tiling.tile_n), false, context);
}

void sm90::launch_persistent(const steps::Gemm& step, const TileShape& shape, cudaStream_t stream) {
  steps::FusedGemm table;
  table.shards = {{step.x, {{step.product.out, 1, 0}}}};
  table.weights = {step.product.weight};
  table.biases = {step.product.bias};
  table.tiling = {shape.n, {1}};
  launch_table(table, shape, step.accumulate, {stream, nullptr, nullptr, false});
}

}  // namespace fp8overlap
