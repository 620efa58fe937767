// The fused kernel's supporting warps: they claim tiles, load them, load their block scales, and
// signal finished shards.
#pragma once

#include "kernels/attempt.cuh"
#include "kernels/sm90/fused_tiles.cuh"

namespace fp8overlap::sm90 {

__device__ __forceinline__ void expect_bytes(uint64_t& barrier, uint32_t bytes) {
  ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &barrier,
                                 bytes);
}

// Whether both blocks' shards arrive within an attempt's patience. `seen` has a bit for each shard.
__device__ __forceinline__ bool await_shards(const FusedParams& params, uint64_t code,
                                             uint32_t& seen) {
#pragma unroll 1
  for (int block = 0; block < kClusterSize; ++block) {
    const int shard = Tile(params, code, 0, block).shard;
    const uint32_t* flag = params.shards[shard].wait;
    if (!flag || seen >> shard & 1) continue;
    if (!wait_briefly(*flag, params.attempt.patience_ns)) return false;
    seen |= 1u << shard;
  }
  return true;
}

// One thread of the cluster. Tiles come from a counter, not by a fixed plan: other kernels may hold
// some of the SMs. It claims each just early enough that the loads never wait for it.
// If a tile's shard is late, that tile and all later ones are left to the completion.
__device__ __forceinline__ void claim_tiles(const FusedParams& params, Barriers& barriers) {
  const Attempt& attempt = params.attempt;
  const int count = attempt.completes() ? __ldcg(attempt.unfinished) : params.num_tiles;
  const auto claim = [&]() -> int {
    const uint32_t last_claim = count + gridDim.x / kClusterSize - 1;
    return params.num_tiles - count + atomicInc(&params.state->next_tile, last_claim);
  };
  const auto in_block = [](uint64_t& word, int block) {
    return static_cast<uint64_t*>(__cluster_map_shared_rank(&word, block));
  };
  uint32_t seen = 0;
  for (TileCursor cursor;; ++cursor.count) {
    const int tile = claim();
    uint64_t code = nth_tile(params, tile);
    if (attempt.patience_ns && code != kNoTile && !await_shards(params, code, seen)) {
      atomicMax(attempt.unfinished, params.num_tiles - tile);
      while (claim() < params.num_tiles) {  // The counter wraps only after all claims.
      }
      code = kNoTile;
    }
#pragma unroll
    for (int block = 0; block < kClusterSize; ++block) {
      ptx::st_async(in_block(barriers.tiles[cursor.slot()], block), code,
                    in_block(barriers.claimed[cursor.slot()], block));
    }
    if (code == kNoTile) return;
    wait_barrier(barriers.running_out, cursor.count % 2);
  }
}

// Orders this thread's loads after the arrival of a tile's shard, which the claim has waited for.
__device__ __forceinline__ void acquire_shard(const FusedParams& params, const Tile& tile,
                                              uint32_t& seen) {
  const uint32_t* flag = params.shards[tile.shard].wait;
  if (!flag || seen >> tile.shard & 1) return;
  load_acquire(*flag);
  ptx::fence_proxy_async();  // TMA reads through another proxy than the flag was.
  seen |= 1u << tile.shard;
}

// One thread. Each block loads its own rows of x, and half of the weight's for both blocks.
template <int kTileN>
__device__ __forceinline__ void load_tiles(const FusedParams& params, SharedMemory shared) {
  constexpr int kHalf = kTileN / kClusterSize;
  constexpr uint16_t kBothBlocks = 0b11;
  Barriers& barriers = shared.barriers();
  const int block = blockIdx.x % kClusterSize;
  const int claim_at = max(0, params.k_steps - kClaimLeadSteps);
  StageCursor stage;
  uint32_t seen = 0;
  for (TileCursor cursor;; ++cursor.count) {
    const volatile uint32_t& num_signalled = barriers.num_signalled;
    while (params.has_signals && num_signalled + kMaxSignalLag < cursor.count) {
    }
    expect_bytes(barriers.claimed[cursor.slot()], sizeof(uint64_t));
    const uint64_t code = cursor.await(barriers);
    if (code == kNoTile) return launch_dependents();
    const Tile tile(params, code, kTileN);
    acquire_shard(params, tile, seen);
    const CUtensorMap* x_map = &params.source_maps[params.second_source >> tile.shard & 1];
    const int top = params.shards[tile.shard].source_row + tile.top;
    for (int step = 0; step < params.k_steps; ++step, stage.advance(params.num_stages)) {
      if (step == claim_at && block == 0) ptx::mbarrier_arrive(&barriers.running_out);
      wait_barrier(barriers.consumed[stage.index], stage.parity ^ 1);
      uint64_t& loaded = barriers.loaded[stage.index];
      char* x = shared.stage(params, kTileN, stage.index);
      expect_bytes(loaded, stage_bytes(kTileN));
      ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, x, x_map,
                                {step * kTileK, top}, &loaded);
      ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global,
                                x + (kTileM + block * kHalf) * kTileK,
                                &params.weight_maps[tile.weight],
                                {step * kTileK, tile.left + block * kHalf}, &loaded, kBothBlocks);
    }
  }
}

// One warp. The scales may have any strides, so they come by plain asynchronous copies.
template <int kTileN>
__device__ __forceinline__ void load_scales(const FusedParams& params, SharedMemory shared) {
  constexpr int kRun = scale_run(kTileN);
  Barriers& barriers = shared.barriers();
  const int lane = threadIdx.x % 32;
  StageCursor stage;
  uint32_t seen = 0;
  for (TileCursor cursor;; ++cursor.count) {
    const uint64_t code = cursor.await(barriers);
    if (code == kNoTile) return;
    const Tile tile(params, code, kTileN);
    if (lane == 0) acquire_shard(params, tile, seen);
    __syncwarp();
    const FusedParams::Weight& weight = params.weights[tile.weight];
    const int64_t row_step = params.shards[tile.shard].scale_col_stride;
    const float* col = weight.scales.at(min(tile.left + lane * kRun, weight.n - 1));
    const float* rows[kTileM / 32];
#pragma unroll
    for (int i = 0; i < kTileM / 32; ++i) rows[i] = tile.row_scale(params, 32 * i + lane);
    for (int step = 0; step < params.k_steps; ++step, stage.advance(params.num_stages)) {
      wait_barrier(barriers.consumed[stage.index], stage.parity ^ 1);
      StageScales& scales = shared.scales(stage.index);
#pragma unroll
      for (int i = 0; i < kTileM / 32; ++i) {
        copy_float_async(&scales.rows[32 * i + lane], rows[i]);
        rows[i] += row_step;
      }
      if (lane < kTileN / kRun) copy_float_async(&scales.cols[lane], col);
      col += weight.scales.col_stride;
      ptx::cp_async_mbarrier_arrive_noinc(&barriers.loaded[stage.index]);
    }
  }
}

// One thread. It takes the fences, which would stall the consumer warps.
template <int kTileN>
__device__ __forceinline__ void signal_shards(const FusedParams& params, SharedMemory shared) {
  Barriers& barriers = shared.barriers();
  for (TileCursor cursor;; ++cursor.count) {
    const uint64_t code = cursor.await(barriers);
    if (code == kNoTile) return;
    const Tile tile(params, code, kTileN);
    wait_barrier(barriers.stored[cursor.slot()], cursor.parity());
    const ShardEntry& shard = params.shards[tile.shard];
    if (uint32_t* flag = shard.signal; flag && tile.exists(params)) {
      const uint32_t last_of_shard = (shard.rows + kTileM - 1) / kTileM * params.col_tiles - 1;
      ptx::fence_proxy_async();
      __threadfence();
      uint32_t* tiles_done = &params.state->tiles_done[tile.shard];
      if (atomicInc(tiles_done, last_of_shard) == last_of_shard) {
        __threadfence_system();
        store_relaxed(*flag, 1);
      }
    }
    *static_cast<volatile uint32_t*>(&barriers.num_signalled) = cursor.count + 1;
  }
}

}  // namespace fp8overlap::sm90
