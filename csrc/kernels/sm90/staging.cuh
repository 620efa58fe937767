// How a warp's 16 rows of a tile reach their matrix: through the warp's own part of shared memory,
// so no warp waits for another, and from there by TMA, so none waits for the memory.
#pragma once

#include "kernels/sm90/scheduler.cuh"

namespace fp8overlap::sm90 {

// Chunks side by side, each 16 rows of kChunkCols elements of kSize bytes.
template <typename Table, int kChunkCols, int kSize>
class StagedRows {
 public:
  __device__ __forceinline__ StagedRows(const Table& table, char* room)
      : table_(table), room_(room) {}

  // Waits until TMA has read what was there. All stores must have been started.
  __device__ __forceinline__ static void acquire() {
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
    __syncwarp();
  }

  // A row's 16-byte vectors are permuted as TMA expects it.
  __device__ __forceinline__ char* vector(int chunk, int row, int index) const {
    const int swizzle = kRowBytes == 128 ? row % 8 : row / 2 % 4;
    return room_ + (chunk * kWarpRows + row) * kRowBytes + (index ^ swizzle) * 16;
  }

  // Sends the chunks to the tile's rows from `top` on. If those rows adjoin in the matrix, they are
  // left for TMA, which `proceed` and `flush` start. At the end of a shard, a segment or a group
  // the lanes store them at once, row by row.
  __device__ __forceinline__ void send(const typename Table::Tile& tile, int top, int num_chunks,
                                       const CUtensorMap& map, const Output& out) {
    const int lane = threadIdx.x % 32;
    ptx::fence_proxy_async(ptx::space_shared);
    __syncwarp();
    map_ = &map, left_ = tile.left, top_ = tile.out_top + top, unsent_ = num_chunks;
    if (__builtin_expect(tile.out_top >= 0, true)) return;
    top_ = uniform(out_rows(table_, tile, top, kWarpRows));
    unsent_ = top_ < 0 ? 0 : num_chunks;
    if (unsent_) return;
#pragma unroll 1
    for (int first = 0; first < num_chunks * kWarpRows; first += 32 / kVectors) {
      const int line = first + lane / kVectors;
      const int chunk = line / kWarpRows, row = line % kWarpRows;
      const int to = table_.out_row(tile, top + row);
      const int col = tile.left + chunk * kChunkCols + lane % kVectors * (16 / kSize);
      if (to < 0 || col >= table_.weights[tile.weight()].n) continue;
      *reinterpret_cast<uint4*>(out.data + to * out.row_bytes + int64_t{col} * kSize) =
          *reinterpret_cast<const uint4*>(vector(chunk, row, lane % kVectors));
    }
  }

  // Starts the store of one chunk. False if none was left.
  __device__ __forceinline__ bool proceed() {
    if (!unsent_) return false;
    --unsent_;
    store(unsent_);
    ptx::cp_async_bulk_commit_group();
    return true;
  }

  // Starts the stores of all that are left.
  __device__ __forceinline__ void flush() {
    if (!unsent_) return;
#pragma unroll 1
    do {
      store(--unsent_);
    } while (unsent_);
    ptx::cp_async_bulk_commit_group();
  }

 private:
  static constexpr int kRowBytes = kChunkCols * kSize, kVectors = kRowBytes / 16;

  __device__ __forceinline__ void store(int chunk) const {
    store_box(*map_, left_ + chunk * kChunkCols, top_, vector(chunk, 0, 0), table_.evicts_first);
  }

  const Table& table_;
  char* const room_;
  const CUtensorMap* map_;
  int left_, top_, unsent_ = 0;
};

}  // namespace fp8overlap::sm90
