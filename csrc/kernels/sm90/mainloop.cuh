// The persistent kernel's consumer warps: they multiply each tile, and pass its sums to an
// epilogue.
//
// A lane's sums[4 j] and [4 j + 1] are columns 8 j + 2 (lane % 4) and the next of row lane / 4;
// sums[4 j + 2] and [4 j + 3] are the same columns eight rows further down.
#pragma once

#include "kernels/sm90/scheduler.cuh"

namespace fp8overlap::sm90 {

// An Epilogue has:
// - `look_ahead(tile)`, which runs beside the tile's first product;
// - `write(tile, top, sums)`, for the scaled sums of the warp's 16 rows from `top` on;
// - `proceed()` and `flush()`, which start one of the stores that `write` left over, or all.
//   `proceed` returns false if there was none.
template <typename Config, typename Epilogue>
class Mainloop {
  using Table = typename Config::Table;
  using Tile = typename Config::Tile;

 public:
  __device__ __forceinline__ Mainloop(const Table& table, typename Config::Shared& shared, int warp)
      : table_(table), shared_(shared), warp_(warp), epilogue_(table, shared.staging[warp]) {}

  __device__ __forceinline__ void run() {
    wait_for_prerequisites();
    if (Config::kOrdered && group()) pass_turn();
    for (;; ++cursor_.count) {
      tile_ = cursor_.await(barriers());
      if (!tile_) break;
      if (kPingPong && !take_tile()) continue;
      if (Config::kHalves && tile_.is_half()) {
        run_tile<Config::kHalves ? kTileN / 2 : kTileN>();
      } else {
        run_tile<kTileN>();
      }
    }
    finish_stores();
    if (Config::kOrdered && !group()) await_turn();
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
  }

 private:
  static constexpr Mode kMode = Config::kMode;
  static constexpr int kTileN = Config::kTileN, kSlabs = Config::kSlabs;
  static constexpr bool kPingPong = Config::kPingPong;
  static constexpr bool kScalesOnce = !Config::kBlockwise && !Config::kWide;
  static constexpr int kPartN = Config::kPartN;
  using Part = float[kPartN / 2];
  using Factors = float2[kMode == Mode::kBlock ? kTileN / Config::kScaleRun : 1];

  __device__ __forceinline__ static int lane() { return threadIdx.x % 32; }
  __device__ __forceinline__ auto& barriers() const { return shared_.barriers; }
  __device__ __forceinline__ int group() const { return warp_ / 4; }
  // The first of the warp's rows of a slab, and the first of the lane's two, within the tile.
  __device__ __forceinline__ int top(int slab) const {
    return (kPingPong ? 4 * slab + warp_ % 4 : warp_) * kWarpRows;
  }
  __device__ __forceinline__ int row(int slab) const { return top(slab) + lane() / 4; }

  template <int kN>
  __device__ __forceinline__ void run_tile() {
    float sums[kSlabs][kN / 2];
    with_operand_types<Config::kWide>(table_.x_type, table_.weight_type, [&](auto x, auto weight) {
      if constexpr (kMode == Mode::kFast) {
        multiply_fast<x(), weight()>(sums);
      } else {
        multiply_promoted<x(), weight()>(sums[0]);
      }
    });
    finish_stores();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if constexpr (kScalesOnce) scale(sums[slab], row_scales_[slab]);
      epilogue_.write(tile_, top(slab), sums[slab]);
    }
    if (table_.has_signals) unreported_ = cursor_.slot();
    if (kPingPong) finish_stores();
  }

  // In ping-pong: skips the other warpgroup's tile, or waits until that has had the tensor cores.
  __device__ __forceinline__ bool take_tile() {
    if (cursor_.count % 2 != group()) {
      stage_.skip(table_.k_steps(tile_), Config::kStages);
      return false;
    }
    look_ahead();
    if (cursor_.count)
      sleep_on_barrier(barriers().issued[1 - group()], (cursor_.count - 1) / 2 % 2);
    return true;
  }

  // With promotion the warpgroups queue their products in turn. Left alone they would share the
  // tensor cores, end together, and then both add while those idle.
  __device__ __forceinline__ void await_turn() const { sync_named(1 + group(), 256); }
  __device__ __forceinline__ void pass_turn() const { arrive_named(2 - group(), 256); }

  // Starts the previous tile's remaining stores. If its shard has a signal, waits for them all and
  // tells the signalling warp.
  __device__ __forceinline__ void finish_stores() {
    epilogue_.flush();
    if (unreported_ < 0) return;
    ptx::cp_async_bulk_wait_group(ptx::n32_t<0>{});
    __syncwarp();
    arrive_once(barriers().stored[unreported_]);
    unreported_ = -1;
  }

  // The previous tile's stores are spread over this one's first steps: in one burst they would
  // hold up the loads.
  __device__ __forceinline__ void continue_stores() {
    if (kPingPong || __builtin_expect(--until_store_ != 0, true)) return;
    if (epilogue_.proceed()) {
      until_store_ = table_.store_interval;
    } else {
      finish_stores();
    }
  }

  // Runs while the tile's first product does, or in ping-pong before. The scales have arrived,
  // since the tile's claim has waited for its shard.
  __device__ __forceinline__ void look_ahead() {
    until_store_ = 1 + (warp_ & table_.store_interval - 1);
    epilogue_.look_ahead(tile_);
    if constexpr (kScalesOnce) {
      const RowScales x = table_.x_scales(tile_);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        row_scales_[slab] = {__ldcg(x.at(row(slab))), __ldcg(x.at(row(slab) + 8))};
      }
      // With row scales this only brings them into L1.
      const int last = table_.weights[tile_.weight()].n - 1;
      weight_scale_ = *table_.weight_scales(tile_).at(min(tile_.left + 8 * lane(), last));
    }
  }

  __device__ __forceinline__ void await_stage() const {
    wait_barrier(barriers().loaded[stage_.index], stage_.parity);
  }
  __device__ __forceinline__ void hand_back(int stage) const {
    arrive_in_blocks(barriers().consumed[stage], kClusterSize);
  }

  // Queues the product of the current stage, for the weight's rows from `first_col` on.
  template <Type kX, Type kWeight, int kCount>
  __device__ __forceinline__ void issue(float (&sums)[kCount], int slab, int first_col, bool keep,
                                        int first = 0, int end = 4) const {
    const uint64_t stage = matrix_descriptor(&shared_.stages[stage_.index]);
    multiply_stage<kX, kWeight>(sums, rows_on(stage, 64 * (kPingPong ? slab : group())),
                                rows_on(stage, kTileM + first_col), keep, first, end);
  }

  // The tensor cores keep the sums.
  template <Type kX, Type kWeight, int kCount>
  __device__ __forceinline__ void multiply_fast(float (&sums)[kSlabs][kCount]) {
    int previous = start_stage<kX, kWeight, false>(sums, 0);
    if (!kPingPong) look_ahead();
    // The other warpgroup takes a stage's time to wake up.
    const auto wake_partner = [&] { arrive_once(barriers().issued[group()]); };
    if (kPingPong && table_.k_steps(tile_) == 1) wake_partner();
#pragma unroll 1
    for (int steps = table_.k_steps(tile_); steps > 1; --steps) {
      if (kPingPong && steps == 2) wake_partner();
      previous = start_stage<kX, kWeight, true>(sums, previous);
      continue_stores();
    }
    wgmma_wait<0>();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) pin(sums[slab]);
    hand_back(previous);
  }

  // Returns the stage's index. Queueing a product blocks until the one before it runs, so the
  // previous stage is handed back on the way.
  template <Type kX, Type kWeight, bool kFollows, int kCount>
  __device__ __forceinline__ int start_stage(float (&sums)[kSlabs][kCount], int previous) {
    constexpr int kAhead = kPingPong ? 4 : 2;
    const int index = stage_.index;
    await_stage();
    wgmma_fence();
    issue<kX, kWeight>(sums[0], 0, 0, kFollows, 0, kAhead);
    wgmma_commit();
    if constexpr (kFollows) {
      wgmma_wait<1>();
      hand_back(previous);
    }
    wgmma_fence();
    issue<kX, kWeight>(sums[kSlabs - 1], kSlabs - 1, 0, kFollows, kAhead % 4);
    wgmma_commit();
    stage_.advance(Config::kStages);
    return index;
  }

  // Each stage is multiplied afresh and added in FP32, while the other warpgroup multiplies. That
  // keeps the tensor cores busy only if nothing but the additions lies between two products. So all
  // else happens while one runs.
  template <Type kX, Type kWeight, int kCount>
  __device__ __forceinline__ void multiply_promoted(float (&sums)[kCount]) {
    Part part;
    await_stage();
    start_part<kX, kWeight>(part, 0);
    look_ahead();
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] = 0;
#pragma unroll 1
    for (int steps = table_.k_steps(tile_); steps > 1; --steps)
      finish_stage<kX, kWeight, true>(sums, part);
    finish_stage<kX, kWeight, false>(sums, part);
  }

  // The current stage's first part has been started.
  template <Type kX, Type kWeight, bool kStartsNext, int kCount>
  __device__ __forceinline__ void finish_stage(float (&sums)[kCount], Part& part) {
    const int stage = stage_.index;
    // With 128x128 scales: the factors of the lane's two rows, for each run of columns.
    Factors factors;
    const auto& scales = shared_.scales[stage];
    if constexpr (Config::kBlockwise) factors[0] = {scales.rows[row(0)], scales.rows[row(0) + 8]};
    if constexpr (kMode == Mode::kBlock) {
#pragma unroll
      for (int run = 2 * kCount / Config::kScaleRun - 1; run >= 0; --run) {
        factors[run] = {factors[0].x * scales.cols[run], factors[0].y * scales.cols[run]};
      }
    }
    if constexpr (kStartsNext) continue_stores();
    if constexpr (kPartN < 2 * kCount) {
      add_part<0>(sums, part, factors, stage);
      start_part<kX, kWeight>(part, kPartN);
    }
    stage_.advance(Config::kStages);
    if constexpr (kStartsNext) await_stage();
    add_part<2 * kCount - kPartN>(sums, part, factors, stage);
    if constexpr (kStartsNext) start_part<kX, kWeight>(part, 0);
    if constexpr (Config::kBlockwise) ptx::mbarrier_arrive(&barriers().scales_read[stage]);
  }

  template <Type kX, Type kWeight>
  __device__ __forceinline__ void start_part(Part& part, int first_col) const {
    if (Config::kOrdered) await_turn();
    wgmma_fence();
    issue<kX, kWeight>(part, 0, first_col, false);
    wgmma_commit();
    if (Config::kOrdered) pass_turn();
  }

  // Waits for the product of a stage's columns from kFirst on, and adds it. After the last columns
  // it hands the stage's operands back.
  template <int kFirst, int kCount>
  __device__ __forceinline__ void add_part(float (&sums)[kCount], Part& part,
                                           const Factors& factors, int stage) const {
    constexpr int kRun = Config::kScaleRun;
    wgmma_wait<0>();
    pin(part);
    if (kFirst + kPartN == 2 * kCount) hand_back(stage);
    float* to = &sums[kFirst / 2];
    if constexpr (kMode == Mode::kBlockRows) {
      add_scaled(to, part, factors[0], &shared_.scales[stage].cols[kFirst]);
    } else {
#pragma unroll
      for (int i = 0; i < kPartN / 2; ++i) {
        if constexpr (kMode == Mode::kBlock) {
          const float2& factor = factors[(kFirst + 2 * i) / kRun];
          to[i] += part[i] * (i & 2 ? factor.y : factor.x);
        } else {
          to[i] += part[i];
        }
      }
    }
    pin(sums);  // Or the next part starts first, in registers that do not exist.
  }

  // Applies tensor and row scales. `rows` are those of the lane's two rows of x.
  template <int kCount>
  __device__ __forceinline__ void scale(float (&sums)[kCount], float2 rows) const {
    const Scales& scales = table_.weight_scales(tile_);
    if (__builtin_expect(scales.scaling == Scaling::kTensor, true)) {
      const float upper = rows.x * weight_scale_, lower = rows.y * weight_scale_;
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i] *= i & 2 ? lower : upper;
      return;
    }
    const int64_t stride = scales.row_stride;
    const int first_col = tile_.left + lane() % 4 * 2;
    const int n = table_.weights[tile_.weight()].n, remaining = n - first_col;
    const float* at = scales.data + first_col * stride;
    // Most tiles need no checks, which would take longer than the products.
    if (stride == 1 && tile_.left + 2 * kCount <= n &&
        reinterpret_cast<uintptr_t>(scales.data) % 8 == 0) {
      return scale_by(sums, rows,
                      [&](int j) { return reinterpret_cast<const float2*>(at)[4 * j]; });
    }
    scale_by(sums, rows, [&](int j) {
      const float2 pair{8 * j < remaining ? *at : 0, 8 * j + 1 < remaining ? at[stride] : 0};
      at += 8 * stride;
      return pair;
    });
  }

  // `cols(j)` gives the scales of the lane's j-th pair of columns, in that order.
  template <int kCount, typename Cols>
  __device__ __forceinline__ static void scale_by(float (&sums)[kCount], float2 rows, Cols cols) {
#pragma unroll
    for (int j = 0; j < kCount / 4; ++j) {
      const auto [first, second] = cols(j);
      sums[4 * j] *= rows.x * first, sums[4 * j + 1] *= rows.x * second;
      sums[4 * j + 2] *= rows.y * first, sums[4 * j + 3] *= rows.y * second;
      // Keeps the loads from all going first, and spilling.
      if (j % (kPingPong ? 4 : 8) == (kPingPong ? 3 : 7)) pin(sums);
    }
  }

  const Table& table_;
  typename Config::Shared& shared_;
  const int warp_;
  Epilogue epilogue_;
  TileCursor<Tile> cursor_;
  StageCursor stage_;
  Tile tile_;
  float2 row_scales_[kSlabs];
  float weight_scale_;
  int unreported_ = -1;
  int until_store_;
};

}  // namespace fp8overlap::sm90
