// The epilogue of a tile: scales and bias, then the store. Each warp does its own 16 rows, so no
// warp waits for another.
//
// A lane's sums[4 j] and [4 j + 1] are columns 8 j + 2 (lane % 4) and the next of row lane / 4;
// sums[4 j + 2] and [4 j + 3] are the same columns eight rows further down.
#pragma once

#include "kernels/numbers.cuh"
#include "kernels/sm90/fused_tiles.cuh"

namespace fp8overlap::sm90 {

template <int kTileN>
class Epilogue {
 public:
  using Sums = float[kTileN / 2];

  __device__ __forceinline__ Epilogue(const FusedParams& params, SharedMemory shared, int warp)
      : params_(params),
        chunks_(shared.stage(params, kTileN, params.num_stages) +
                warp * params.chunks_per_warp * chunk_bytes(kTileN)),
        warp_top_(warp * kWarpRows) {}

  // Applies tensor and row scales. `row_scales` are those of the lane's two rows of x.
  __device__ __forceinline__ void scale(const Tile& tile, Sums& sums, float2 row_scales,
                                        float tensor_scale) const {
    const FusedParams::Weight& weight = params_.weights[tile.weight];
    if (weight.scales.scaling == Scaling::kTensor) {
      const float upper = row_scales.x * tensor_scale, lower = row_scales.y * tensor_scale;
#pragma unroll
      for (int i = 0; i < kTileN / 2; ++i) sums[i] *= i & 2 ? lower : upper;
      return;
    }
    const int64_t stride = weight.scales.row_stride;
    const int remaining = cols_left(tile);
    const float* at = weight.scales.data + first_col(tile) * stride;
#pragma unroll
    for (int j = 0; j < kTileN / 8; ++j, at += 8 * stride) {
      const float first = 8 * j < remaining ? *at : 0, second = 8 * j < remaining ? at[stride] : 0;
      sums[4 * j] *= row_scales.x * first, sums[4 * j + 1] *= row_scales.x * second;
      sums[4 * j + 2] *= row_scales.y * first, sums[4 * j + 3] *= row_scales.y * second;
      if (j % 16 == 15) pin(sums);  // Keeps the loads from all going first, and spilling.
    }
  }

  __device__ __forceinline__ void write(const Tile& tile, Sums& sums) {
    const FusedParams::Weight& weight = params_.weights[tile.weight];
    const ShardEntry& shard = params_.shards[tile.shard];
    if (tile.top + warp_top_ >= shard.rows) return;
    if constexpr (kTileN % kBlock == 0) {
      if (shard.wire_scales >= 0) return write_fp8(tile, sums);
    }
    with_wide_type(params_.out_type, [&](auto type) {
      if (weight.bias) add_bias<type()>(tile, sums);
      if constexpr (type() == Type::kFP32) {
        write_fp32(tile, sums);
      } else {
        write_16_bits<type()>(tile, sums);
      }
    });
  }

 private:
  static constexpr int kChunkCols = chunk_cols(kTileN);
  static constexpr int kNumChunks = kTileN / kChunkCols;

  __device__ __forceinline__ static int lane() { return threadIdx.x % 32; }
  __device__ __forceinline__ static int first_col(const Tile& tile) {
    return tile.left + lane() % 4 * 2;
  }
  // The lane's j-th pair of columns exists if 8 j is less than this.
  __device__ __forceinline__ int cols_left(const Tile& tile) const {
    return params_.weights[tile.weight].n - first_col(tile);
  }

  // Where one of the warp's rows goes in the output. Negative past the shard's end.
  __device__ __forceinline__ int out_row(const Tile& tile, int row) const {
    const ShardEntry& shard = params_.shards[tile.shard];
    row += tile.top + warp_top_;
    if (row < shard.segment_rows) return shard.out_row + row;
    if (row >= shard.rows) return -1;
    return shard.out_row + row +
           row / shard.segment_rows * (params_.segment_period - shard.segment_rows);
  }

  // The warp's first row in the output if all its rows follow that, and otherwise negative.
  __device__ __forceinline__ int first_out_row(const Tile& tile) const {
    const int first = out_row(tile, 0);
    return out_row(tile, kWarpRows - 1) == first + kWarpRows - 1 ? first : -1;
  }

  template <Type kType>
  __device__ __forceinline__ void add_bias(const Tile& tile, Sums& sums) const {
    const char* bias =
        params_.weights[tile.weight].bias + int64_t{first_col(tile)} * size_of(kType);
    const int remaining = cols_left(tile);
#pragma unroll
    for (int j = 0; j < kTileN / 8; ++j) {
      const float2 pair =
          8 * j < remaining ? load_pair<kType>(bias + 8 * j * size_of(kType)) : float2{};
      sums[4 * j] += pair.x, sums[4 * j + 1] += pair.y;
      sums[4 * j + 2] += pair.x, sums[4 * j + 3] += pair.y;
    }
  }

  // Room for a tile's chunk, once TMA has read what was there. A warp has room for either a whole
  // tile or two chunks, which it then uses in turn.
  __device__ __forceinline__ char* acquire(int chunk) {
    const bool whole = params_.chunks_per_warp == kNumChunks;
    if (!whole) {
      ptx::cp_async_bulk_wait_group_read(ptx::n32_t<1>{});
    } else if (chunk == 0) {
      ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
    }
    __syncwarp();
    turn_ ^= 1;
    return chunks_ + (whole ? chunk : turn_) * chunk_bytes(kTileN);
  }

  // How the 16-byte vectors of a chunk's row are permuted, as TMA expects it.
  template <int kRowBytes>
  __device__ __forceinline__ static int swizzle(int row) {
    return kRowBytes == 128 ? row % 8 : row / 2 % 4;
  }

  // Stores a chunk of elements of kSize bytes. TMA takes it if the warp's rows adjoin in the
  // output, from `first_row` on. At the end of a shard or a segment the lanes store it row by row.
  template <int kRowBytes, int kSize>
  __device__ __forceinline__ void send(const Tile& tile, const CUtensorMap& map, const Output& out,
                                       const char* chunk, int left, int first_row) const {
    ptx::fence_proxy_async(ptx::space_shared);
    __syncwarp();
    if (first_row < 0) {
      constexpr int kVectors = kRowBytes / 16;
      const int vector = lane() % kVectors, col = left + vector * (16 / kSize);
#pragma unroll 1
      for (int row = lane() / kVectors; row < kWarpRows; row += 32 / kVectors) {
        const int to = out_row(tile, row);
        if (to < 0 || col >= params_.weights[tile.weight].n) continue;
        *reinterpret_cast<uint4*>(out.data + to * out.row_bytes + int64_t{col} * kSize) =
            reinterpret_cast<const uint4*>(chunk +
                                           row * kRowBytes)[vector ^ swizzle<kRowBytes>(row)];
      }
    } else if (lane() == 0) {
      ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &map, {left, first_row},
                                chunk);
    }
    // Even an empty group counts, which keeps `acquire` in step.
    if (lane() == 0) ptx::cp_async_bulk_commit_group();
  }

  template <Type kType>
  __device__ __forceinline__ void write_16_bits(const Tile& tile, const Sums& sums) {
    constexpr int kRowBytes = 2 * kChunkCols;
    const int first_row = first_out_row(tile), row = lane() % 16;
#pragma unroll
    for (int chunk = 0; chunk < kNumChunks; ++chunk) {
      char* room = acquire(chunk);
#pragma unroll
      for (int j = 0; j < kChunkCols / 8; j += 2) {
        const float* from = &sums[chunk * kChunkCols / 2 + 4 * j];
        store_matrices(room + row * kRowBytes + ((j + lane() / 16) ^ swizzle<kRowBytes>(row)) * 16,
                       {pack_pair<kType>(from[0], from[1]), pack_pair<kType>(from[2], from[3]),
                        pack_pair<kType>(from[4], from[5]), pack_pair<kType>(from[6], from[7])});
      }
      send<kRowBytes, 2>(tile, params_.out_maps[tile.weight], params_.weights[tile.weight].out,
                         room, tile.left + chunk * kChunkCols, first_row);
    }
  }

  __device__ __forceinline__ void write_fp32(const Tile& tile, const Sums& sums) const {
    const Output& out = params_.weights[tile.weight].out;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = out_row(tile, lane() / 4 + 8 * half);
      if (row < 0) continue;
      float2* at = reinterpret_cast<float2*>(out.data + row * out.row_bytes) + first_col(tile) / 2;
#pragma unroll
      for (int j = 0; j < kTileN / 8; ++j) {
        if (8 * j < cols_left(tile))
          at[4 * j] = {sums[4 * j + 2 * half], sums[4 * j + 2 * half + 1]};
      }
    }
  }

  // E4M3 with 1x128 scales, for the wire.
  __device__ __forceinline__ void write_fp8(const Tile& tile, const Sums& sums) {
    const ShardEntry& shard = params_.shards[tile.shard];
    const int first_row = first_out_row(tile), top = tile.top + warp_top_;
    float* scales = reinterpret_cast<float*>(params_.wire.data + int64_t{shard.wire_scales} * 16);
#pragma unroll
    for (int chunk = 0; chunk < kTileN / kBlock; ++chunk) {
      const int left = tile.left + chunk * kBlock;
      char* room = acquire(chunk);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float* from = &sums[chunk * kBlock / 2 + 2 * half];
        const int row = lane() / 4 + 8 * half;
        float amax = 0;
#pragma unroll
        for (int j = 0; j < kBlock / 8; ++j)
          amax = larger(larger(amax, from[4 * j]), from[4 * j + 1]);
        const float scale = scale_for<Type::kE4M3>(largest_of_lanes<4>(amax), false);
        const float inverse = __frcp_rn(scale);
        if (lane() % 4 == 0 && top + row < shard.rows && left < params_.weights[0].n) {
          scales[int64_t{left / kBlock} * shard.rows + top + row] = scale;
        }
#pragma unroll
        for (int j = 0; j < kBlock / 8; ++j) {
          char* at = room + row * kBlock + (j / 2 ^ swizzle<kBlock>(row)) * 16 + j % 2 * 8 +
                     lane() % 4 * 2;
          *reinterpret_cast<uint16_t*>(at) =
              pack_pair<Type::kE4M3>(from[4 * j] * inverse, from[4 * j + 1] * inverse);
        }
      }
      send<kBlock, 1>(tile, params_.wire_map, params_.wire, room, left, first_row);
    }
  }

  const FusedParams& params_;
  char* chunks_;
  int warp_top_;
  int turn_ = 0;
};

}  // namespace fp8overlap::sm90
