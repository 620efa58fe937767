// The grouped FP8 GEMM for experts that have few rows. Its time is that of reading their weights.
//
// As in split_k.cu the weight is WGMMA's first operand, and the rows are its narrow second. Here
// the experts give enough tiles for all SMs, so K is not split. A block's loads run on from one
// tile into the next. Those of the weight do not wait for the previous kernel, which only writes
// the rows: the memory stays busy while the small kernels between two GEMMs run.
#include <algorithm>

#include "kernels/groups.cuh"
#include "kernels/launch.cuh"
#include "kernels/octets.cuh"
#include "kernels/sm90/instructions.cuh"
#include "kernels/sm90/tensor_map.h"

namespace fp8overlap::sm90 {
namespace {

constexpr int kTileN = 128, kConsumerWarps = kTileN / 16;
// Two more warps load: one the weight, and one the rows.
constexpr int kThreads = 32 * (kConsumerWarps + 2);

struct FewRowsParams {
  CUtensorMap x_map, weight_map;
  GroupedProblem problem;
  steps::Ids ids;  // If present, the groups' ends are worked out from them.
};

template <int kRows>
struct Shared {
  struct Stage {
    char weight[kTileN * kBlock], x[kRows * kBlock];
  };
  struct Scales {
    float weight[kTileN], x[kRows];
  };
  // It leaves room for the blocks of the kernel that follows.
  static constexpr int kStages = (kSharedBytes - (16 << 10)) / (sizeof(Stage) + sizeof(Scales));

  Stage stages[kStages];
  Scales scales[kStages];
  uint64_t loaded[kStages], consumed[kStages];
  int ends[kMaxExperts];
};

struct Tile {
  GroupProduct group;
  int top, left;  // Within the group's output.
};

// Calls `action` with each of this block's tiles, in a whole warp.
template <int kRows, typename Action>
__device__ __forceinline__ void for_each_tile(const GroupedProblem& problem, const int* ends,
                                              Action action) {
  const int col_tiles = (problem.cols + kTileN - 1) / kTileN;
  const int num_tiles = GroupWalk(problem, ends, kRows, col_tiles).count();
  // Half of the SMs can saturate the memory, but a short last round of tiles cannot. So only as
  // many blocks work as make all rounds equally long.
  const int rounds = max(1, (num_tiles + gridDim.x - 1) / gridDim.x);
  const int num_workers = (num_tiles + rounds - 1) / rounds;
  GroupWalk walk(problem, ends, kRows, col_tiles);
#pragma unroll 1
  for (int n = blockIdx.x; blockIdx.x < num_workers && walk.seek(n); n += num_workers) {
    const int row_tiles = (walk.product.rows + kRows - 1) / kRows;
    action(Tile{walk.product, walk.index % row_tiles * kRows, walk.index / row_tiles * kTileN});
  }
}

// One warp loads one operand's part of every stage, with its scales.
template <int kRows, bool kOfWeight>
__device__ __forceinline__ void load(const FewRowsParams& params, Shared<kRows>& shared) {
  constexpr int kCount = kOfWeight ? kTileN : kRows;
  const GroupedProblem& problem = params.problem;
  const Scales& scales = (kOfWeight ? problem.weight : problem.x).operand.scales;
  const bool by_row = scales.scaling == Scaling::kRow || scales.scaling == Scaling::k1x128;
  const int lane = threadIdx.x % 32;
  StageCursor stage;
  for_each_tile<kRows>(problem, shared.ends, [&](const Tile& tile) {
    const GroupProduct::Start start = kOfWeight ? tile.group.weight : tile.group.x;
    const int first = kOfWeight ? tile.left : tile.top;
    const int remaining = (kOfWeight ? problem.cols : tile.group.rows) - first - lane;
    const float* scale = scales.at(first + lane) + start.scales;
    if (!kOfWeight) wait_for_prerequisites();
    for (int step = 0; step < problem.k_steps; ++step, stage.advance(shared.kStages)) {
      wait_barrier(shared.consumed[stage.index], stage.parity ^ 1);
      uint64_t& loaded = shared.loaded[stage.index];
      auto& [weight, x] = shared.stages[stage.index];
      if (elect_one()) {
        expect_bytes(loaded, kCount * kBlock);
        const int col = step * kBlock, row = start.top + first;
        // The weights would otherwise push the small kernels' code and data out of L2.
        if constexpr (kOfWeight) {
          stream_box(weight, params.weight_map, col, row, loaded);
        } else {
          ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, x, &params.x_map,
                                    {col, row}, &loaded);
        }
      }
      auto& [of_weight, of_x] = shared.scales[stage.index];
      copy_floats_async<kCount>(kOfWeight ? of_weight : of_x, scale, by_row ? scales.row_stride : 0,
                                remaining);
      ptx::cp_async_mbarrier_arrive_noinc(&loaded);
      if (scales.blockwise()) scale += scales.col_stride;
    }
  });
}

// Rows and columns past the matrices' ends get whatever is in shared memory, and are dropped.
template <int kRows, Type kWeight, Type kX>
__device__ __forceinline__ void multiply(const GroupedProblem& problem, Shared<kRows>& shared,
                                         int warp) {
  const int lane = threadIdx.x % 32, col = 16 * warp + lane / 4;
  StageCursor stage;
  for_each_tile<kRows>(problem, shared.ends, [&](const Tile& tile) {
    float sums[kRows / 2] = {}, part[kRows / 2];
    const auto start = [&] {
      const uint64_t room = matrix_descriptor(&shared.stages[stage.index]);
      wgmma_fence();
      multiply_stage<kWeight, kX>(part, rows_on(room, warp / 4 * 64), rows_on(room, kTileN), false);
      wgmma_commit();
    };
    // Only the additions lie between two products. All else happens while one runs.
    const auto finish = [&](auto starts_next) {
      const int index = stage.index;
      const auto& scales = shared.scales[index];
      const float2 of_weight{scales.weight[col], scales.weight[col + 8]};
      stage.advance(shared.kStages);
      if (starts_next) wait_barrier(shared.loaded[stage.index], stage.parity);
      wgmma_wait<0>();
      pin(part);
      add_scaled(sums, part, of_weight, scales.x);
      pin(sums);
      if (starts_next) start();
      ptx::mbarrier_arrive(&shared.consumed[index]);
    };
    wait_barrier(shared.loaded[stage.index], stage.parity);
    start();
#pragma unroll 1
    for (int steps = problem.k_steps; steps > 1; --steps) finish(std::true_type{});
    finish(std::false_type{});
    const Matrix& out = problem.out;
    const int top = tile.top + lane % 4 * 2, left = tile.left + col;
    with_wide_type(out.type, [&](auto type) {
      char* first = vector_at<type()>(out, tile.group.out_top + top, left);
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) {
        const int down = i / 4 * 8 + i % 2, right = (i & 2) * 4;
        if (top + down >= tile.group.rows || left + right >= problem.cols) continue;
        auto* at = reinterpret_cast<BitsOf<type()>*>(first) + down * out.row_stride + right;
        *at = Octet<type()>::from([&](int) { return sums[i]; }).words[0];
      }
    });
  });
}

// Finds the ends that a Route step may still be writing. `ends` is valid after a barrier.
__device__ __forceinline__ void count_ends(const steps::Ids& ids, int num_groups, int* ends) {
  const int num_choices = ids.matrix.rows * ids.matrix.cols;
  int expert = expert_of(ids, threadIdx.x, num_groups);
  for (int group = threadIdx.x; group < num_groups; group += kThreads) ends[group] = 0;
  __syncthreads();
  for (int choice = threadIdx.x; choice < num_choices;) {
    if (expert >= 0) atomicAdd(&ends[expert], 1);
    expert = expert_of(ids, choice += kThreads, num_groups);
  }
  __syncthreads();
  if (threadIdx.x < 32) accumulate_counts(ends, num_groups);
}

template <int kRows>
__global__ void __launch_bounds__(kThreads, 2)
    few_rows_gemm(const __grid_constant__ FewRowsParams params) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<kRows>*>(memory);
  const GroupedProblem& problem = params.problem;
  if (threadIdx.x == 32) prefetch_map(params.weight_map), prefetch_map(params.x_map);
  if (params.ids.matrix) count_ends(params.ids, problem.num_groups, shared.ends);
  for (int group = threadIdx.x; !params.ids.matrix && group < problem.num_groups;
       group += kThreads) {
    shared.ends[group] = __ldcg(problem.ends + group);
  }
  if (threadIdx.x < shared.kStages) {
    ptx::mbarrier_init(&shared.loaded[threadIdx.x], 2 * (1 + 32));
    ptx::mbarrier_init(&shared.consumed[threadIdx.x], 32 * kConsumerWarps);
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }
  __syncthreads();
  const int warp = warp_index();
  if (warp == kConsumerWarps) {
    load<kRows, true>(params, shared);
  } else if (warp > kConsumerWarps) {
    load<kRows, false>(params, shared);
  } else {
    wait_for_prerequisites();
    launch_dependents();
    with_operand_types<false>(
        problem.weight.operand.data.type, problem.x.operand.data.type,
        [&](auto weight, auto x) { multiply<kRows, weight(), x()>(problem, shared, warp); });
  }
}

template <int kRows>
void launch_rows(const GroupedProblem& problem, const steps::Ids& ids, cudaStream_t stream) {
  const FewRowsParams params{byte_map(problem.x.operand.data, kRows),
                             byte_map(problem.weight.operand.data, kTileN), problem, ids};
  const int64_t tiles = problem.most_row_tiles(kRows) * ceil_div(problem.cols, kTileN);
  const dim3 blocks(std::min<int64_t>(tiles, current_device_info().num_sms));
  launch(few_rows_gemm<kRows>, "launching the GEMM for few rows",
         {blocks, kThreads, sizeof(Shared<kRows>)}, stream, params);
}

}  // namespace

void launch_few_rows(const GroupedProblem& problem, int tile_rows, const steps::Ids& ids,
                     cudaStream_t stream) {
  (tile_rows == 16   ? launch_rows<16>
   : tile_rows == 32 ? launch_rows<32>
                     : launch_rows<64>)(problem, ids, stream);
}

}  // namespace fp8overlap::sm90
