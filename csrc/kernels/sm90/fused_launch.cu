// Turns a Fused step into the kernel's parameters.
#include <algorithm>
#include <stdexcept>

#include "cuda/runtime.h"
#include "kernels/kernels.h"
#include "kernels/sm90/fused_params.h"

namespace fp8overlap {
namespace {

using namespace sm90;

constexpr int kSwizzleAlignment = 1024;

// `segments` matrices like `matrix`, `segment_bytes` apart; with 0 segments the map has two axes.
CUtensorMap tensor_map(const Matrix& matrix, uint32_t box_rows, uint32_t box_cols,
                       uint64_t segments = 0, uint64_t segment_bytes = 0) {
  const int size = size_of(matrix.type);
  const cuuint64_t extents[] = {cuuint64_t(matrix.cols), cuuint64_t(matrix.rows), segments};
  const cuuint64_t strides[] = {cuuint64_t(matrix.leading_bytes()), segment_bytes};
  const cuuint32_t box[] = {box_cols, box_rows, 1}, steps[] = {1, 1, 1};
  CUtensorMap map;
  check(driver().cuTensorMapEncodeTiled(
            &map, size == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
            segments ? 3 : 2, matrix.data, extents, strides, box, steps,
            CU_TENSOR_MAP_INTERLEAVE_NONE,
            box_cols * size == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
            CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a matrix to TMA");
  return map;
}

void describe_operands(const FusedProblem& problem, FusedParams& params) {
  const int width = problem.width;
  params.has_own = problem.own.data.data;
  params.has_wire = problem.wire.data.data;
  params.x_map = tensor_map(problem.x.data, kTileM, kTileK);
  params.own_map = params.has_own ? tensor_map(problem.own.data, kTileM, kTileK) : params.x_map;
  if (params.has_wire) {
    params.wire_map =
        tensor_map(problem.wire.data, kWarpRows, kBlock, problem.order.size(), problem.wire_stride);
  }
  params.x_scales = problem.x.scales;
  params.own_scales = problem.own.scales;
  params.wire_scales = problem.wire.scales;
  params.wire_stride = problem.wire_stride;
  params.x_type = problem.x.data.type;
  params.weight_type = problem.products.front().weight.data.type;
  FusedParams::Weight* next = params.weights;
  for (const auto& [weight, bias, out] : problem.products) {
    params.col_tiles += ceil_div(out.cols, width);
    *next = {tensor_map(weight.data, width / kClusterSize, kTileK),
             {},
             weight.scales,
             out,
             bias,
             params.col_tiles};
    if (out.type != Type::kFP32) {
      const int64_t rows = problem.segment_rows;
      next->out_map = tensor_map(out.take_rows(0, rows), kWarpRows, chunk_cols(width),
                                 out.rows / rows, rows * out.leading_bytes());
    }
    ++next;
  }
}

void describe_shards(const FusedProblem& problem, FusedParams& params) {
  params.num_shards = problem.order.size();
  params.total_rows = problem.x.data.rows;
  params.shard_rows = problem.shard_rows;
  params.segment_rows = problem.segment_rows;
  params.row_tiles_per_shard = ceil_div(problem.shard_rows, kTileM);
  params.k_steps = ceil_div(problem.x.data.cols, kTileK);
  for (int position = 0; position < params.num_shards; ++position) {
    params.order[position] = problem.order[position];
    params.waits[position] = problem.waits[position];
    params.signals[position] = problem.signals[position];
    params.has_signals |= problem.signals[position] != nullptr;
  }
  int shards = 0, *end = params.band_ends;
  for (int band : problem.bands) {
    shards += band;
    *end++ = ceil_div(shards * params.row_tiles_per_shard, kClusterSize);
  }
  params.num_tiles = end[-1] * params.col_tiles;
}

// Divides shared memory among stages and output chunks, and returns how much of it is used.
int lay_out_shared_memory(const FusedProblem& problem, Mode mode, FusedParams& params) {
  const int width = problem.width, available = current_device_info().shared_bytes;
  const auto total_bytes = [&] {
    const int scales = mode == Mode::kBlock ? params.num_stages * sizeof(StageScales) : 0;
    params.stages_offset = round_up(sizeof(Barriers) + scales, kSwizzleAlignment);
    return params.stages_offset + params.num_stages * stage_bytes(width) +
           kConsumerWarps * params.chunks_per_warp * chunk_bytes(width);
  };
  params.num_stages = kMaxStages;
  params.chunks_per_warp = std::min(2, width / chunk_cols(width));
  while (total_bytes() > available) --params.num_stages;
  const int least = std::exchange(params.chunks_per_warp, width / chunk_cols(width));
  if (total_bytes() > available) params.chunks_per_warp = least;
  return total_bytes();
}

}  // namespace

void launch_fused(const FusedProblem& problem, cudaStream_t stream) {
  const int width = problem.width;
  if (width % 32 || width < 64 || width == 224 || width > 256 ||
      problem.products.size() > kMaxWeights || (problem.wire.data.data && width % kBlock)) {
    throw std::logic_error("the fused kernel has no such variant");
  }
  const Mode mode = problem.x.scales.blockwise() ? Mode::kBlock
                    : problem.fast_accum         ? Mode::kFast
                                                 : Mode::kPromoted;
  FusedParams params{};
  params.peers = problem.peers;
  describe_operands(problem, params);
  describe_shards(problem, params);
  const int shared_bytes = lay_out_shared_memory(problem, mode, params);
  const int num_sms = current_device_info().num_sms - problem.spare_sms;
  const auto launch = mode == Mode::kFast       ? launch_mode<Mode::kFast>
                      : mode == Mode::kPromoted ? launch_mode<Mode::kPromoted>
                                                : launch_mode<Mode::kBlock>;
  launch(params, width, std::min(params.num_tiles, num_sms / kClusterSize), shared_bytes, stream);
}

}  // namespace fp8overlap
