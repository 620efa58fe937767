// Casts and transposes each expert's rows by themselves. A thread block takes a run of the tiles of
// one block of rows, so that it looks those rows up only once.
#include <algorithm>

#include "cuda/context.h"
#include "kernels/groups.cuh"
#include "kernels/launch.cuh"
#include "kernels/tile_stores.cuh"

namespace fp8overlap {
namespace {

using steps::Groups;

constexpr int kRunTiles = 4;

__device__ __forceinline__ Span span_of(const Groups& groups, int group) {
  return groups.ends ? Span::of(groups.ends.at<int>(0), group)
                     : Span{group * groups.size, groups.size};
}

// Where the matrix holds one of the groups' rows.
__device__ __forceinline__ int source_row(const Groups& groups, int row) {
  return groups.choices ? *groups.choices.at<int>(row) / groups.top_k : row;
}

// A block of rows. `top` counts from its group's first row.
struct Block {
  int group, top;
  Span span;

  // For a whole warp.
  __device__ __forceinline__ Block(const Groups& groups, int index) {
    if (!groups.ends) {
      const int blocks = (groups.size + kBlock - 1) / kBlock;
      group = index / blocks, top = index % blocks * kBlock, span = span_of(groups, group);
      return;
    }
    int earlier = 0;  // The groups after the first that start no later than this block.
    for (int each = 1 + threadIdx.x % 32; each < groups.num_groups; each += 32) {
      earlier += first_block(*groups.ends.at<int>(0, each - 1), each) <= index;
    }
    group = __reduce_add_sync(~0u, earlier), span = span_of(groups, group);
    top = (index - first_block(span.start, group)) * kBlock;
  }

  __device__ __forceinline__ bool is_used() const { return top == 0 || top < span.count; }
};

struct GroupCastParams {
  steps::GroupCast step;
  int num_blocks, col_tiles;
};

// Into two panels, straight from the registers.
template <Type kSource>
__device__ __forceinline__ void store_wide_panels(Patch<kSource>& patch, const steps::Stack& target,
                                                  int block, int col) {
  constexpr int kPanelRows = kBlock / 2;
  const int64_t first = (2 * int64_t{block} + patch_row() / kPanelRows) * target.rows + col;
  with_16_bit_type(target.operand.data.type, [&](auto type) {
    patch.forget_values();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (col + i >= target.rows) break;
      Octet<type()>::from([&](int row) {
        return patch(row, i);
      }).store(vector_at<type()>(target.operand.data, first + i, patch_row() % kPanelRows));
    }
  });
}

template <Type kType>
__global__ void __launch_bounds__(kTileThreads, kType == Type::kFP32 ? 2 : 4)
    cast_groups(const __grid_constant__ GroupCastParams params) {
  __shared__ Transposed transposed;
  __shared__ float warps[kTileWarps];
  wait_for_prerequisites();
  launch_dependents();
  const auto& [source, scales] = params.step.source;
  const auto& [out, out_scales] = params.step.target.operand;
  const steps::Stack& target = params.step.target;
  const Groups& groups = params.step.groups;
  // Tokens are read several times, so all blocks take the same columns while those are in L2.
  const int num_runs = gridDim.x / params.num_blocks;
  const int index = groups.choices ? blockIdx.x % params.num_blocks : blockIdx.x / num_runs;
  const int run = groups.choices ? blockIdx.x / params.num_blocks : blockIdx.x % num_runs;
  const Block block(groups, index);
  if (!block.is_used()) return;
  // Each of the 16 threads of a patch's rows looks one of them up.
  const int line = block.top + patch_row() + threadIdx.x % 8;
  const int own_row = line < block.span.count ? source_row(groups, block.span.start + line) : -1;

  for (int tile = run * kRunTiles; tile < min((run + 1) * kRunTiles, params.col_tiles); ++tile) {
    const Corner corner{0, static_cast<uint32_t>(tile)};
    Patch<kType> patch;
    patch.gather(source, own_row, corner.col());
    float own_scale = 0;
    if (is_fp8(kType) && own_row >= 0) {
      own_scale = groups.ends
                      ? *scales.at(own_row, tile)
                      : scales.at(line, tile)[first_scale(scales, block.group, groups.size)];
    }
    if constexpr (!is_fp8(kType)) {
      if (!is_fp8(out.type)) {
        store_wide_panels(patch, target, index, corner.col());
        continue;
      }
    }
    float scale;
    if (out_scales.scaling == Scaling::kTensor) {
      scale = out_scales.data[block.group * out_scales.row_stride];
    } else {
      const float largest =
          largest_of_block(is_fp8(kType) ? fabsf(own_scale) : patch.largest(), warps);
      scale = is_fp8(kType)
                  ? larger(kLeastScale, largest * (largest_value(kType) / largest_value(out.type)))
                  : scale_for<Type::kE4M3>(largest, true);
      if (threadIdx.x == 0) {
        *(target.in_panels ? out_scales.at(tile * kBlock, index)
                           : out_scales.at(index * kBlock, tile)) = scale;
      }
    }
    const float inverse = __frcp_rn(scale);
    Bytes bytes[8];
    with_fp8_type(out.type, [&](auto type) {
      patch.forget_values();
#pragma unroll
      for (int row = 0; row < 8; ++row) {
        const Octet<kType>& values = patch.lines[row];
        const float factor =
            is_fp8(kType) ? __shfl_sync(~0u, own_scale * inverse, row, 8) : inverse;
        bytes[row] = bytes_of<type()>([&](int i) { return values[i] * factor; });
      }
    });
    if (target.in_panels) {
      transposed.put_rows(bytes);
      transposed.store(out.take_rows(int64_t{index} * target.rows, target.rows), corner);
    } else {
      store_rowwise(
          bytes, out.take_rows(block.span.start + block.top, block.span.count - block.top), corner);
    }
    __syncthreads();
  }
}

constexpr int kMaxScaleJobs = 4, kScaleThreads = 1024;

struct ScaleParams {
  steps::ScaleJob jobs[kMaxScaleJobs];
};

__global__ void __launch_bounds__(kScaleThreads)
    largest_scales(const __grid_constant__ ScaleParams params) {
  __shared__ float warps[kScaleThreads / 32];
  wait_for_prerequisites();
  launch_dependents();
  const steps::ScaleJob& job = params.jobs[blockIdx.y];
  const Span span = span_of(job.groups, blockIdx.x);
  float largest = kLeastScale;
#pragma unroll 4
  for (int row = threadIdx.x; row < span.count; row += kScaleThreads) {
    largest = larger(largest, *job.scales.at<float>(source_row(job.groups, span.start + row)));
  }
  largest = largest_of_warp(largest);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = largest;
  __syncthreads();
  largest = largest_of_warp(warps[threadIdx.x % 32]);
  if (threadIdx.x == 0) *job.target.at<float>(blockIdx.x) = largest;
}

}  // namespace

void steps::GroupCast::queue(const Context& context) const {
  const Matrix& out = target.operand.data;
  GroupCastParams params{*this};
  params.num_blocks = target.in_panels ? out.rows / target.rows / size_of(out.type)
                                       : groups.num_groups * ceil_div(groups.size, kBlock);
  params.col_tiles = ceil_div(target.in_panels ? target.rows : out.cols, kBlock);
  const dim3 blocks(params.num_blocks * ceil_div(params.col_tiles, kRunTiles));
  with_type(source.data.type, [&](auto type) {
    launch(cast_groups<type()>, "casting the experts' matrices", {blocks, kTileThreads},
           context.stream, params);
  });
}

void steps::LargestScales::queue(const Context& context) const {
  ScaleParams params;
  const dim3 blocks(jobs.at(0).groups.num_groups, copy_list(jobs, params.jobs));
  launch(largest_scales, "finding the experts' scales", {blocks, kScaleThreads}, context.stream,
         params);
}

}  // namespace fp8overlap
