// Turns a grouped GEMM into the persistent kernel's parameters.
#include "kernels/sm90/group_table.cuh"
#include "kernels/sm90/tensor_map.h"

namespace fp8overlap::sm90 {

void launch_persistent(const GroupedProblem& problem, cudaStream_t stream) {
  const auto& [x, x_scales] = problem.x.operand;
  const auto& [weight, weight_scales] = problem.weight.operand;
  const Matrix& out = problem.out;
  GroupTable table{};
  table.problem = problem;
  table.x_maps[0] = byte_map(x, kTileM), table.x_maps[1] = byte_map(x, kTileM / kClusterSize);
  table.weight_maps[0] = byte_map(weight, weight_box_rows(kGroupTileN));
  if (out.type != Type::kFP32)
    table.out_maps[0] = tensor_map(out, kWarpRows, chunk_cols(kGroupTileN));
  table.weights[0] = {weight_scales, {out.data, out.leading_bytes()}, nullptr, problem.cols};
  table.col_tiles = ceil_div(problem.cols, kGroupTileN);
  table.store_interval = problem.k_steps < 8 ? 1 : 2;
  table.x_type = x.type, table.weight_type = weight.type, table.out_type = out.type;
  table.accumulate = table.has_addends = problem.accumulate;
  table.evicts_first = out.rows * out.cols * size_of(out.type) > current_device_info().l2_bytes;
  const bool by_row = x_scales.scaling == Scaling::kRow || x_scales.scaling == Scaling::k1x128;
  table.scale_row_stride = by_row ? x_scales.row_stride : 0;
  table.scale_step_stride = x_scales.blockwise() ? x_scales.col_stride : 0;
  table.x_panel_rows = problem.x.in_panels ? problem.x.rows : 0;
  table.weight_panel_rows = problem.weight.in_panels ? problem.weight.rows : 0;
  const Mode mode = mode_of(weight_scales.scaling, problem.fast_accum);
  const auto launch = !is_fp8(x.type)        ? launch_groups<Mode::kFast, true>
                      : mode == Mode::kBlock ? launch_groups<Mode::kBlock, false>
                      : mode == Mode::kFast  ? launch_groups<Mode::kFast, false>
                                             : launch_groups<Mode::kPromoted, false>;
  launch(table, problem.most_row_tiles(kClusterSize * kTileM) * table.col_tiles, stream);
}

}  // namespace fp8overlap::sm90
