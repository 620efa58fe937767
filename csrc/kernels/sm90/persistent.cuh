// The persistent FP8 GEMM. It works through a table of shards; if asked, it waits for each just
// before it loads its rows, and signals each shard of its output as soon as that is complete.
//
// A cluster of two blocks takes a tile of 256 rows, and shares the weight's rows by multicast. In
// each block the first warpgroup has the supporting roles, and two more multiply. Only an attempt
// waits for peers, and not for long; every other wait is for a warp of the same cluster.
#pragma once

#include <iterator>

#include "kernels/sm90/epilogue.cuh"
#include "kernels/sm90/loader.cuh"
#include "kernels/sm90/mainloop.cuh"

namespace fp8overlap::sm90 {

template <typename Config>
__device__ __forceinline__ void set_up(const PersistentParams& params, Barriers& barriers) {
  const int index = threadIdx.x;
  if (index < kMaxStages) {
    ptx::mbarrier_init(&barriers.loaded[index], Config::kBlockwise ? 1 + 32 : 1);
    ptx::mbarrier_init(&barriers.consumed[index], kClusterSize * Config::kWarpsATile);
    if (Config::kBlockwise) ptx::mbarrier_init(&barriers.scales_read[index], 32 * kConsumerWarps);
  }
  if (index < kRingLength) {
    ptx::mbarrier_init(&barriers.claimed[index], 1);
    ptx::mbarrier_init(&barriers.stored[index], uint32_t{Config::kWarpsATile});
    if (index < 2) ptx::mbarrier_init(&barriers.issued[index], 4);
    if (index == 0) ptx::mbarrier_init(&barriers.running_out, 1), barriers.num_signalled = 0;
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }
  if (index == 32) {
    prefetch_map(params.source_maps[0]), prefetch_map(params.source_maps[1]);
    prefetch_map(params.weight_maps[0]);
  }
}

// Each role waits for the previous kernel itself, as late as it can.
template <typename Config, typename Epilogue>
__global__ void __cluster_dims__(kClusterSize, 1, 1) __launch_bounds__(kThreads, 1)
    persistent_gemm(const __grid_constant__ PersistentParams params) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<typename Config::Shared*>(memory);
  if (is_needless(params.attempt)) return;
  set_up<Config>(params, shared.barriers);
  __syncthreads();
  ptx::barrier_cluster_arrive(ptx::sem_relaxed);
  const int warp = warp_index();
  const bool claims = warp == 3 && blockIdx.x % kClusterSize == 0;
  if (!claims) ptx::barrier_cluster_wait();  // That warp has work to do first.
  if (warp < 4) {
    give_registers<40>();
    if (warp == 0) load_tiles<Config>(params, shared);
    if constexpr (Config::kBlockwise) {
      if (warp == 1) load_scales<Config>(params, shared);
    }
    if (warp == 2 && params.has_signals) signal_shards(params, shared.barriers);
    if (claims) claim_tiles(params, Config::kTileN, shared.barriers);
    __syncwarp();
  } else {
    take_registers<232>();
    Mainloop<Config, Epilogue>(params, shared, warp - 4).run();
  }
  cluster_exit();
}

template <typename Config>
void launch_config(const PersistentParams& params, cudaStream_t stream) {
  auto kernel = persistent_gemm<Config, LinearEpilogue<Config>>;
  if constexpr (Config::kTileN % kBlock == 0 && Config::kMode != Mode::kBlockRows) {
    if (params.wire.data) kernel = persistent_gemm<Config, WireEpilogue<Config>>;
  }
  const int clusters = std::min(params.num_tiles, current_device_info().num_sms / kClusterSize);
  launch(kernel, "launching the persistent GEMM",
         {dim3(clusters * kClusterSize), kThreads, sizeof(typename Config::Shared)}, stream,
         params);
}

template <Mode kMode, int kIndex = 0>
void launch_entry(const PersistentParams& params, int index, cudaStream_t stream) {
  if constexpr (kIndex < std::size(kTileShapes)) {
    if constexpr (kTileShapes[kIndex].mode == kMode) {
      if (index == kIndex) return launch_config<Config<kIndex>>(params, stream);
    }
    launch_entry<kMode, kIndex + 1>(params, index, stream);
  }
}

template <Mode kMode>
void launch_mode(const PersistentParams& params, const TileShape& shape, cudaStream_t stream) {
  launch_entry<kMode>(params, &shape - kTileShapes, stream);
}

}  // namespace fp8overlap::sm90
