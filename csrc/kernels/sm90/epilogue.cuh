// What becomes of a tile's sums. mainloop.cuh says what an epilogue is, and how the sums lie.
#pragma once

#include "kernels/numbers.cuh"
#include "kernels/sm90/shard_table.cuh"
#include "kernels/sm90/staging.cuh"

namespace fp8overlap::sm90 {

// Adds the bias, and the output's old values if asked, and stores in 16 or 32 bits.
template <typename Config>
class LinearEpilogue {
 public:
  using Table = typename Config::Table;
  using Tile = typename Config::Tile;

  __device__ __forceinline__ LinearEpilogue(const Table& table, char* staging)
      : table_(table), staging_(staging), staged_(table, staging) {}

  __device__ __forceinline__ bool proceed() { return staged_.proceed(); }
  __device__ __forceinline__ void flush() { staged_.flush(); }

  __device__ __forceinline__ void look_ahead(const Tile& tile) const {
    if (!table_.has_addends) return;
    const Weight& weight = table_.weights[tile.weight()];
    const int col = tile.left + 8 * lane();
    if (weight.bias && col < weight.n) {
      prefetch_to_l1(weight.bias + int64_t{col} * size_of(table_.out_type));
    }
  }

  template <int kCount>
  __device__ __forceinline__ void write(const Tile& tile, int top, float (&sums)[kCount]) {
    const Type type = table_.out_type;
    if (__builtin_expect(table_.has_addends, false)) {
      with_wide_type(type, [&](auto wide) {
        if (const char* bias = table_.weights[tile.weight()].bias)
          add<wide()>(tile, sums, bias, bias);
        if (wide() != Type::kFP32 && table_.accumulate) {
          add<wide()>(tile, sums, line(tile, top, 0), line(tile, top, 1));
        }
      });
    }
    if (__builtin_expect(type == Type::kBF16, true))
      return write_16_bits<Type::kBF16>(tile, top, sums);
    type == Type::kFP16 ? write_16_bits<Type::kFP16>(tile, top, sums) : write_fp32(tile, top, sums);
  }

 protected:
  __device__ __forceinline__ static int lane() { return threadIdx.x % 32; }

  const Table& table_;
  char* staging_;

 private:
  static constexpr int kChunkCols = chunk_cols(Config::kTileN);

  __device__ __forceinline__ static int first_col(const Tile& tile) {
    return tile.left + lane() % 4 * 2;
  }
  // The lane's j-th pair of columns exists if 8 j is less than this.
  __device__ __forceinline__ int cols_left(const Tile& tile) const {
    return table_.weights[tile.weight()].n - first_col(tile);
  }
  // The lane's upper or lower row of the output; null if there is none.
  __device__ __forceinline__ char* line(const Tile& tile, int top, int half) const {
    const Output& out = table_.weights[tile.weight()].out;
    const int row = table_.out_row(tile, top + lane() / 4 + 8 * half);
    return row < 0 ? nullptr : out.data + row * out.row_bytes;
  }

  // Adds one row in memory to each of the lane's two.
  template <Type kType, int kCount>
  __device__ __forceinline__ void add(const Tile& tile, float (&sums)[kCount], const char* upper,
                                      const char* lower) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const char* from = half ? lower : upper;
      const int remaining = from ? cols_left(tile) : 0;
      from += int64_t{first_col(tile)} * size_of(kType);
#pragma unroll
      for (int j = 0; j < kCount / 4; ++j) {
        const float2 pair =
            8 * j < remaining ? load_pair<kType>(from + 8 * j * size_of(kType)) : float2{};
        sums[4 * j + 2 * half] += pair.x, sums[4 * j + 2 * half + 1] += pair.y;
        if (j % (Config::kPingPong ? 4 : 16) == 3)
          pin(sums);  // Or the loads all go first, and spill.
      }
    }
  }

  template <Type kType, int kCount>
  __device__ __forceinline__ void write_16_bits(const Tile& tile, int top,
                                                const float (&sums)[kCount]) {
    if (Config::kPingPong) staged_.flush();  // The first slab's stores.
    staged_.acquire();
#pragma unroll
    for (int col = 0; col < 2 * kCount; col += 16) {
      const float* from = &sums[col / 2];
      store_matrices(
          staged_.vector(col / kChunkCols, lane() % 16, col % kChunkCols / 8 + lane() / 16),
          {pack_pair<kType>(from[0], from[1]), pack_pair<kType>(from[2], from[3]),
           pack_pair<kType>(from[4], from[5]), pack_pair<kType>(from[6], from[7])});
    }
    staged_.send(tile, top, 2 * kCount / kChunkCols, table_.out_maps[tile.weight()],
                 table_.weights[tile.weight()].out);
  }

  // Each element gets one addition, so those in memory repeat their bits too.
  template <int kCount>
  __device__ __forceinline__ void write_fp32(const Tile& tile, int top,
                                             const float (&sums)[kCount]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      char* row = line(tile, top, half);
      const int remaining = row ? cols_left(tile) : 0;
      float2* at = reinterpret_cast<float2*>(row) + first_col(tile) / 2;
      const auto for_each_pair = [&](auto action) {
#pragma unroll
        for (int j = 0; j < kCount / 4; ++j) {
          if (8 * j < remaining)
            action(at + 4 * j, float2{sums[4 * j + 2 * half], sums[4 * j + 2 * half + 1]});
        }
      };
      if (table_.accumulate) {
        for_each_pair([](float2* to, float2 pair) { add_in_memory(to, pair); });
      } else {
        for_each_pair([](float2* to, float2 pair) { *to = pair; });
      }
    }
  }

  StagedRows<Table, kChunkCols, 2> staged_;
};

// The same, but the shards that leave for a peer become E4M3 with 1x128 scales.
template <typename Config>
class WireEpilogue : public LinearEpilogue<Config> {
  using Base = LinearEpilogue<Config>;
  using Base::lane, Base::table_;
  using Table = ShardTable;
  using Tile = ShardTable::Tile;

 public:
  using Base::Base;

  template <int kCount>
  __device__ __forceinline__ void write(const Tile& tile, int top, float (&sums)[kCount]) {
    constexpr int kNumChunks = 2 * kCount / kBlock;
    const ShardEntry& shard = table_.shards[tile.shard()];
    if (shard.wire_scales < 0) return Base::write(tile, top, sums);
    if (tile.top + top >= shard.rows) return;
    float* scales = reinterpret_cast<float*>(table_.wire.data + int64_t{shard.wire_scales} * 16);
    StagedRows<Table, kBlock, 1> staged(table_, this->staging_);
    staged.acquire();
#pragma unroll
    for (int chunk = 0; chunk < kNumChunks; ++chunk) {
      const int left = tile.left + chunk * kBlock;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float* from = &sums[chunk * kBlock / 2 + 2 * half];
        const int row = lane() / 4 + 8 * half, row_in_shard = tile.top + top + row;
        float amax = 0;
#pragma unroll
        for (int j = 0; j < kBlock / 8; ++j)
          amax = larger(larger(amax, from[4 * j]), from[4 * j + 1]);
        const float scale = scale_for<Type::kE4M3>(largest_of_lanes<4>(amax), false);
        const float inverse = __frcp_rn(scale);
        if (lane() % 4 == 0 && row_in_shard < shard.rows && left < table_.weights[0].n) {
          scales[int64_t{left / kBlock} * shard.rows + row_in_shard] = scale;
        }
#pragma unroll
        for (int j = 0; j < kBlock / 8; ++j) {
          char* at = staged.vector(chunk, row, j / 2) + j % 2 * 8 + lane() % 4 * 2;
          *reinterpret_cast<uint16_t*>(at) =
              pack_pair<Type::kE4M3>(from[4 * j] * inverse, from[4 * j + 1] * inverse);
        }
      }
    }
    staged.send(tile, top, kNumChunks, table_.wire_map, table_.wire);
    staged.flush();
  }
};

}  // namespace fp8overlap::sm90
