// The persistent kernel's consumer warps: they multiply each tile, and pass its sums to an
// epilogue.
//
// A lane's sums[4 j] and [4 j + 1] are columns 8 j + 2 (lane % 4) and the next of row lane / 4;
// sums[4 j + 2] and [4 j + 3] are the same columns eight rows further down.
#pragma once

#include "kernels/sm90/scheduler.cuh"

namespace fp8overlap::sm90 {

// An Epilogue has `look_ahead(tile)`, which runs beside the tile's first product, and
// `write(tile, top, sums)` for the warp's 16 rows from `top` on. The sums are scaled.
template <typename Config, typename Epilogue>
class Mainloop {
 public:
  __device__ __forceinline__ Mainloop(const PersistentParams& params,
                                      typename Config::Shared& shared, int warp)
      : params_(params), shared_(shared), warp_(warp), epilogue_(params, shared.staging[warp]) {}

  __device__ __forceinline__ void run() {
    wait_for_prerequisites();
    if (!kPingPong && params_.stagger && group()) wait_barrier(barriers().issued[0], 0);
    for (;; ++cursor_.count) {
      code_ = cursor_.await(barriers());
      if (code_ == kNoTile) break;
      if (kPingPong && !take_turn()) continue;
      float sums[kSlabs][kTileN / 2];
      with_fp8_types(params_.x_type, params_.weight_type,
                     [&](auto x, auto weight) { multiply<x(), weight()>(sums); });
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        if constexpr (!Config::kBlockwise) scale(sums[slab], row_scales_[slab]);
        epilogue_.write(tile_, top(slab), sums[slab]);
      }
      if (params_.has_signals) unreported_ = cursor_.slot();
      if (kPingPong) report_stored();
    }
    report_stored();
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
  }

 private:
  static constexpr Mode kMode = Config::kMode;
  static constexpr int kTileN = Config::kTileN, kSlabs = Config::kSlabs;
  static constexpr bool kPingPong = Config::kPingPong;
  // Promotion needs a second set of sums. For the widest tile only half a set fits the registers.
  static constexpr int kPartN = kTileN == 256 ? 128 : kTileN;

  __device__ __forceinline__ static int lane() { return threadIdx.x % 32; }
  __device__ __forceinline__ Barriers& barriers() const { return shared_.barriers; }
  __device__ __forceinline__ int group() const { return warp_ / 4; }
  // The first of the warp's rows of a slab, and the first of the lane's two, within the tile.
  __device__ __forceinline__ int top(int slab) const {
    return (kPingPong ? 4 * slab + warp_ % 4 : warp_) * kWarpRows;
  }
  __device__ __forceinline__ int row(int slab) const { return top(slab) + lane() / 4; }

  // Skips the other warpgroup's tile, or waits until that has had the tensor cores.
  __device__ __forceinline__ bool take_turn() {
    if (cursor_.count % 2 != group()) {
      stage_.skip(params_.k_steps, Config::kStages);
      return false;
    }
    if (cursor_.count) wait_barrier(barriers().issued[1 - group()], (cursor_.count - 1) / 2 % 2);
    return true;
  }

  // Tells the signalling warp about the previous tile. A little way into the next tile its stores
  // have long landed, so this does not wait.
  __device__ __forceinline__ void report_stored() {
    if (unreported_ < 0) return;
    ptx::cp_async_bulk_wait_group(ptx::n32_t<0>{});
    __syncwarp();
    if (lane() == 0) ptx::mbarrier_arrive(&barriers().stored[unreported_]);
    unreported_ = -1;
  }

  // Runs while the tile's first product does. The scales have arrived, since its stage has.
  __device__ __forceinline__ void look_ahead() {
    tile_ = Tile(params_, code_, kTileN);
    epilogue_.look_ahead(tile_);
    if constexpr (!Config::kBlockwise) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        row_scales_[slab] = {__ldcg(tile_.row_scale(params_, row(slab))),
                             __ldcg(tile_.row_scale(params_, row(slab) + 8))};
      }
      // With row scales this only brings them into L1.
      const PersistentParams::Weight& weight = params_.weights[tile_.weight];
      weight_scale_ = *weight.scales.at(min(tile_.left + 8 * lane(), weight.n - 1));
    }
  }

  __device__ __forceinline__ void hand_back(int stage) const {
    if (lane() < kClusterSize) arrive_in_block(barriers().consumed[stage], lane());
  }

  // Queues the product of the current stage, for the weight's rows from `first_col` on.
  template <Type kX, Type kWeight, int kCount>
  __device__ __forceinline__ void issue(float (&sums)[kCount], int slab, int first_col,
                                        bool keep) const {
    const uint64_t stage = matrix_descriptor(&shared_.stages[stage_.index]);
    multiply_stage<kX, kWeight>(sums, rows_on(stage, 64 * (kPingPong ? slab : group())),
                                rows_on(stage, kTileM + first_col), keep);
  }

  template <Type kX, Type kWeight>
  __device__ __forceinline__ void multiply(float (&sums)[kSlabs][kTileN / 2]) {
    const int report_at = min(2, params_.k_steps - 1);
    if constexpr (kMode != Mode::kFast) {
#pragma unroll
      for (float& sum : sums[0]) sum = 0;
    }
    int previous = 0, step = 0;
#pragma unroll 1
    do {
      wait_barrier(barriers().loaded[stage_.index], stage_.parity);
      if constexpr (kMode == Mode::kFast) {
        wgmma_fence();
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) issue<kX, kWeight>(sums[slab], slab, 0, step > 0);
        wgmma_commit();
        if (step == 0) look_ahead();
        wgmma_wait<1>();
        if (step > 0) hand_back(previous);
        previous = stage_.index;
      } else {
        promote<kX, kWeight>(sums[0], step == 0);
      }
      if (!kPingPong && step == report_at) {
        report_stored();
      }
      if (!kPingPong && step + 1 == params_.stagger && !cursor_.count && !group() && lane() == 0)
        ptx::mbarrier_arrive(&barriers().issued[0]);
      stage_.advance(Config::kStages);
    } while (++step < params_.k_steps);
    if constexpr (kMode == Mode::kFast) {
      if (kPingPong && lane() == 0) ptx::mbarrier_arrive(&barriers().issued[group()]);
      wgmma_wait<0>();
#pragma unroll
      for (auto& slab : sums) pin(slab);
      hand_back(previous);
    }
  }

  // Multiplies one stage afresh and adds it in FP32. The other warpgroup multiplies meanwhile.
  template <Type kX, Type kWeight>
  __device__ __forceinline__ void promote(float (&sums)[kTileN / 2], bool starts_tile) {
    constexpr int kRun = Config::kScaleRun;
    const auto& scales = shared_.scales[stage_.index];
    const auto release = [&] {
      __syncwarp();
      hand_back(stage_.index);
    };
#pragma unroll
    for (int first = 0; first < kTileN; first += kPartN) {
      const bool is_last = first + kPartN == kTileN;
      float part[kPartN / 2];
      wgmma_fence();
      issue<kX, kWeight>(part, 0, first, false);
      wgmma_commit();
      if (first == 0 && starts_tile) look_ahead();
      float2 rows, factors[kMode == Mode::kBlock ? kPartN / kRun : 1];
      if constexpr (Config::kBlockwise) rows = {scales.rows[row(0)], scales.rows[row(0) + 8]};
      if constexpr (kMode == Mode::kBlock) {
#pragma unroll
        for (int run = 0; run < kPartN / kRun; ++run) {
          const float col = scales.cols[first / kRun + run];
          factors[run] = {rows.x * col, rows.y * col};
        }
      }
      wgmma_wait<0>();
      pin(part);
      if (is_last && kMode != Mode::kBlockRows) release();
      float* to = &sums[first / 2];
      if constexpr (kMode == Mode::kBlockRows) {
        add_scaled(to, part, rows, &scales.cols[first]);
      } else {
#pragma unroll
        for (int i = 0; i < kPartN / 2; ++i) {
          if constexpr (kMode == Mode::kBlock) {
            to[i] += part[i] * (i & 2 ? factors[2 * i / kRun].y : factors[2 * i / kRun].x);
          } else {
            to[i] += part[i];
          }
        }
      }
      pin(sums);  // Or the next part starts first, in registers that do not exist.
      if (is_last && kMode == Mode::kBlockRows) release();
    }
  }

  // Applies tensor and row scales. `rows` are those of the lane's two rows of x.
  __device__ __forceinline__ void scale(float (&sums)[kTileN / 2], float2 rows) const {
    const PersistentParams::Weight& weight = params_.weights[tile_.weight];
    if (weight.scales.scaling == Scaling::kTensor) {
      const float upper = rows.x * weight_scale_, lower = rows.y * weight_scale_;
#pragma unroll
      for (int i = 0; i < kTileN / 2; ++i) sums[i] *= i & 2 ? lower : upper;
      return;
    }
    const int64_t stride = weight.scales.row_stride;
    const int first_col = tile_.left + lane() % 4 * 2, remaining = weight.n - first_col;
    const float* at = weight.scales.data + first_col * stride;
#pragma unroll
    for (int j = 0; j < kTileN / 8; ++j, at += 8 * stride) {
      const float first = 8 * j < remaining ? *at : 0, second = 8 * j < remaining ? at[stride] : 0;
      sums[4 * j] *= rows.x * first, sums[4 * j + 1] *= rows.x * second;
      sums[4 * j + 2] *= rows.y * first, sums[4 * j + 3] *= rows.y * second;
      // Keeps the loads from all going first, and spilling.
      if (j % (kPingPong ? 4 : 16) == (kPingPong ? 3 : 15)) pin(sums);
    }
  }

  const PersistentParams& params_;
  typename Config::Shared& shared_;
  const int warp_;
  Epilogue epilogue_;
  TileCursor cursor_;
  StageCursor stage_;
  uint64_t code_;
  Tile tile_;
  float2 row_scales_[kSlabs];
  float weight_scale_;
  int unreported_ = -1;
};

}  // namespace fp8overlap::sm90
