// How a warp's 16 rows of a tile reach their matrix: through the warp's own part of shared memory,
// so no warp waits for another, and from there by TMA, so none waits for the memory.
#pragma once

#include "kernels/sm90/scheduler.cuh"

namespace fp8overlap::sm90 {

// Where a row of a tile goes in the output. Negative past the shard's end.
__device__ __forceinline__ int out_row(const PersistentParams& params, const Tile& tile, int row) {
  const ShardEntry& shard = params.shards[tile.shard];
  row += tile.top;
  if (row < shard.segment_rows) return shard.out_row + row;
  if (row >= shard.rows) return -1;
  return shard.out_row + row +
         row / shard.segment_rows * (params.segment_period - shard.segment_rows);
}

// kNumChunks chunks side by side, each 16 rows of kChunkCols elements of kSize bytes.
template <int kNumChunks, int kChunkCols, int kSize>
struct StagedRows {
  static constexpr int kRowBytes = kChunkCols * kSize, kVectors = kRowBytes / 16;
  char* room;

  // Waits until TMA has read what was there.
  __device__ __forceinline__ static void acquire() {
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
    __syncwarp();
  }

  // A row's 16-byte vectors are permuted as TMA expects it.
  __device__ __forceinline__ char* vector(int chunk, int row, int index) const {
    const int swizzle = kRowBytes == 128 ? row % 8 : row / 2 % 4;
    return room + (chunk * kWarpRows + row) * kRowBytes + (index ^ swizzle) * 16;
  }

  // Stores the chunks to the tile's rows from `top` on, and the matrix's columns from `left` on.
  // TMA takes them if those rows adjoin in the matrix. At the end of a shard or a segment the lanes
  // store them row by row.
  __device__ __forceinline__ void send(const PersistentParams& params, const Tile& tile, int top,
                                       int left, const CUtensorMap& map, const Output& out) const {
    const int lane = threadIdx.x % 32, first = out_row(params, tile, top);
    const bool adjoin = out_row(params, tile, top + kWarpRows - 1) == first + kWarpRows - 1;
    ptx::fence_proxy_async(ptx::space_shared);
    __syncwarp();
    if (adjoin) {
      if (!elect_one()) return;
#pragma unroll
      for (int chunk = 0; chunk < kNumChunks; ++chunk) {
        ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &map,
                                  {left + chunk * kChunkCols, first}, vector(chunk, 0, 0));
      }
      return ptx::cp_async_bulk_commit_group();
    }
#pragma unroll 1
    for (int line = lane / kVectors; line < kNumChunks * kWarpRows; line += 32 / kVectors) {
      const int chunk = line / kWarpRows, row = line % kWarpRows;
      const int to = out_row(params, tile, top + row);
      const int col = left + chunk * kChunkCols + lane % kVectors * (16 / kSize);
      if (to < 0 || col >= params.weights[tile.weight].n) continue;
      *reinterpret_cast<uint4*>(out.data + to * out.row_bytes + int64_t{col} * kSize) =
          *reinterpret_cast<const uint4*>(vector(chunk, row, lane % kVectors));
    }
  }
};

}  // namespace fp8overlap::sm90
