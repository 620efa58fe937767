// The end of a tile: scales and bias, then the store. Each warp does its own 16 rows, so no warp
// waits for another.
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
    if (!tile.exists || tile.top + warp_top_ >= params_.shard_rows) return;
    if constexpr (kTileN % kBlock == 0) {
      if (params_.has_wire && params_.signals[tile.position]) return write_fp8(tile, sums);
    }
    with_wide_type(weight.out.type, [&](auto type) {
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
    return static_cast<int>(params_.weights[tile.weight].out.cols) - first_col(tile);
  }

  // The warp's first row within its segment, and that segment's index in the output.
  __device__ __forceinline__ int2 place(const Tile& tile) const {
    const int row = tile.top + warp_top_;
    if (params_.segment_rows == params_.shard_rows) return {row, tile.shard};
    const int sequence = row / params_.segment_rows;
    return {row - sequence * params_.segment_rows, sequence * params_.num_shards + tile.shard};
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

  // TMA leaves out whatever lies past the segment's rows or the output's columns.
  __device__ __forceinline__ static void send(const CUtensorMap& map, const char* chunk, int left,
                                              int2 place) {
    ptx::fence_proxy_async(ptx::space_shared);
    __syncwarp();
    if (lane() == 0) {
      ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &map,
                                {left, place.x, place.y}, chunk);
      ptx::cp_async_bulk_commit_group();
    }
  }

  template <Type kType>
  __device__ __forceinline__ void write_16_bits(const Tile& tile, const Sums& sums) {
    const int2 where = place(tile);
    const int row = lane() % 16;
    const int swizzle = kChunkCols == 64 ? row % 8 : row / 2 % 4;
#pragma unroll
    for (int chunk = 0; chunk < kNumChunks; ++chunk) {
      char* room = acquire(chunk);
#pragma unroll
      for (int j = 0; j < kChunkCols / 8; j += 2) {
        const float* from = &sums[chunk * kChunkCols / 2 + 4 * j];
        store_matrices(room + row * 2 * kChunkCols + ((j + lane() / 16) ^ swizzle) * 16,
                       {pack_pair<kType>(from[0], from[1]), pack_pair<kType>(from[2], from[3]),
                        pack_pair<kType>(from[4], from[5]), pack_pair<kType>(from[6], from[7])});
      }
      send(params_.weights[tile.weight].out_map, room, tile.left + chunk * kChunkCols, where);
    }
  }

  __device__ __forceinline__ void write_fp32(const Tile& tile, const Sums& sums) const {
    const Matrix& out = params_.weights[tile.weight].out;
    const int2 where = place(tile);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = where.x + lane() / 4 + 8 * half;
      if (row >= params_.segment_rows) continue;
      float2* at = out.at<float2>(int64_t{where.y} * params_.segment_rows + row, first_col(tile));
#pragma unroll
      for (int j = 0; j < kTileN / 8; ++j) {
        if (8 * j < cols_left(tile))
          at[4 * j] = {sums[4 * j + 2 * half], sums[4 * j + 2 * half + 1]};
      }
    }
  }

  // E4M3 with 1x128 scales, for the wire.
  __device__ __forceinline__ void write_fp8(const Tile& tile, const Sums& sums) {
    const int2 where = place(tile);
    const Scales& scales = params_.wire_scales;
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
        if (lane() % 4 == 0 && where.x + row < params_.shard_rows &&
            left < params_.weights[0].out.cols) {
          scales.data[tile.shard * (params_.wire_stride / 4) + (where.x + row) * scales.row_stride +
                      left / kBlock * scales.col_stride] = scale;
        }
#pragma unroll
        for (int j = 0; j < kBlock / 8; ++j) {
          char* at = room + row * kBlock + (j / 2 ^ row % 8) * 16 + j % 2 * 8 + lane() % 4 * 2;
          *reinterpret_cast<uint16_t*>(at) =
              pack_pair<Type::kE4M3>(from[4 * j] * inverse, from[4 * j + 1] * inverse);
        }
      }
      send(params_.wire_map, room, left, where);
    }
  }

  const FusedParams& params_;
  char* chunks_;
  int warp_top_;
  int turn_ = 0;
};

}  // namespace fp8overlap::sm90
