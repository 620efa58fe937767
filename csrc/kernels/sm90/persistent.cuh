// The persistent GEMM. It works through a table of tiles: the experts' groups, or a dense GEMM's
// shards. If asked, it waits for each shard just before it loads its rows, and signals each shard
// of its output as soon as that is complete.
//
// A cluster of two blocks takes a tile of 256 rows, and shares the weight's rows by multicast. In
// each block the first warpgroup has the supporting roles, and two more multiply. Only an attempt
// waits for peers, and not for long; every other wait is for a warp of the same cluster.
#pragma once

#include <iterator>

#include "kernels/sm90/epilogue.cuh"
#include "kernels/sm90/group_table.cuh"
#include "kernels/sm90/loader.cuh"
#include "kernels/sm90/mainloop.cuh"

namespace fp8overlap::sm90 {

template <typename Config>
__device__ __forceinline__ void set_up(const typename Config::Table& table,
                                       typename Config::Barriers& barriers) {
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
  if (index == 32) table.prefetch_maps();
}

// Each role waits for the previous kernel itself, as late as it can.
template <typename Config, typename Epilogue>
__global__ void __cluster_dims__(kClusterSize, 1, 1) __launch_bounds__(kThreads, 1)
    persistent_gemm(const __grid_constant__ typename Config::Table table) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<typename Config::Shared*>(memory);
  if (table.has_no_work()) return;
  set_up<Config>(table, shared.barriers);
  __syncthreads();
  ptx::barrier_cluster_arrive(ptx::sem_relaxed);
  const int warp = warp_index();
  const bool claims = warp == 3 && blockIdx.x % kClusterSize == 0;
  if (!claims) ptx::barrier_cluster_wait();  // That warp has work to do first.
  if (warp < 4) {
    give_registers<40>();
    if (warp == 0) load_tiles<Config>(table, shared);
    if constexpr (Config::kBlockwise) {
      if (warp == 1) load_scales<Config>(table, shared);
    }
    if (warp == 2 && table.has_signals) table.signal_tiles(shared.barriers);
    if (claims) table.claim_tiles(Config::kTileN, shared.barriers);
    __syncwarp();
  } else {
    take_registers<232>();
    Mainloop<Config, Epilogue>(table, shared, warp - 4).run();
  }
  cluster_exit();
}

template <typename Config, typename Epilogue = LinearEpilogue<Config>>
void launch_config(const typename Config::Table& table, int num_tiles, cudaStream_t stream) {
  const int clusters = std::min(num_tiles, current_device_info().num_sms / kClusterSize);
  launch(persistent_gemm<Config, Epilogue>, "launching the persistent GEMM",
         {dim3(clusters * kClusterSize), kThreads, sizeof(typename Config::Shared)}, stream, table);
}

template <Mode kMode, bool kWide>
void launch_groups(const GroupTable& table, int num_tiles, cudaStream_t stream) {
  launch_config<Config<GroupTable, kMode, kGroupTileN, kWide>>(table, num_tiles, stream);
}

template <typename Config>
void launch_shards(const ShardTable& table, cudaStream_t stream) {
  if constexpr (Config::kTileN % kBlock == 0 && Config::kMode != Mode::kBlockRows) {
    if (table.wire.data) {
      return launch_config<Config, WireEpilogue<Config>>(table, table.num_tiles, stream);
    }
  }
  launch_config<Config>(table, table.num_tiles, stream);
}

template <Mode kMode, int kIndex = 0>
void launch_entry(const ShardTable& table, int index, cudaStream_t stream) {
  if constexpr (kIndex < std::size(kTileShapes)) {
    if constexpr (kTileShapes[kIndex].mode == kMode) {
      if (index == kIndex)
        return launch_shards<Config<ShardTable, kMode, kTileShapes[kIndex].n>>(table, stream);
    }
    launch_entry<kMode, kIndex + 1>(table, index, stream);
  }
}

template <Mode kMode>
void launch_mode(const ShardTable& table, const TileShape& shape, cudaStream_t stream) {
  launch_entry<kMode>(table, &shape - kTileShapes, stream);
}

}  // namespace fp8overlap::sm90
