// Casts matrices row by row. The threads of a row hold it in their registers, so it is read once.
//
// A thread has so few values that checks would take longer than its work. So these kernels come in
// two forms. The regular one needs aligned rows that are a multiple of 8 long and fit the
// registers. The other takes any row, in chunks, and reads all but the last of those twice.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "kernels/formulas.cuh"
#include "kernels/launch.cuh"
#include "kernels/tile.cuh"

namespace fp8overlap {

// How a launch covers its rows. A row has blockDim.x threads, and if those are one warp, a block
// takes several rows.
struct RowWalk {
  int num_rows, num_chunks;
  const int* end;  // If not null, the rows from this one on are left alone.

  // Backwards: the kernel before this one has left the last rows in L2. Negative if there is none.
  __device__ __forceinline__ int row() const {
    return (end ? *end : num_rows) - 1 - static_cast<int>(blockIdx.x * blockDim.y + threadIdx.y);
  }

  // Measures each chunk, settles the scales, and stores each chunk. `compute(chunk)` has made it
  // the one in the registers.
  template <bool kRegular, typename Compute, typename Measure, typename Settle, typename Store>
  __device__ __forceinline__ void run(Compute compute, Measure measure, Settle settle,
                                      Store store) const {
    const int last = kRegular ? 0 : num_chunks - 1;
#pragma unroll 1
    for (int turn = 0; turn <= 2 * last; ++turn) {
      const int chunk = last - abs(turn - last);
      compute(chunk);
      if (turn <= last) measure();
      if (turn == last) settle();
      if (turn >= last) store(chunk);
    }
  }
};

struct RowLaunch {
  RowWalk walk;
  Grid grid;
  bool is_regular = true;

  // For a kernel whose threads each hold that many octets of a chunk. The first of `matrices` has
  // all rows, and any of the others may be absent.
  RowLaunch(std::initializer_list<Matrix> matrices, const Matrix& end, int octets_a_thread,
            int most_threads) {
    int64_t octets = 0;
    for (const Matrix& matrix : matrices) {
      if (!matrix) continue;
      octets = std::max(octets, ceil_div(matrix.cols, 8));
      with_type(matrix.type, [&](auto type) {
        is_regular &= in_vectors<type()>(matrix, 0) && matrix.cols % 8 == 0;
      });
    }
    // Few rows leave SMs idle, and are done soonest by many threads.
    const int rows = matrices.begin()->rows;
    const bool are_few = rows < current_device_info().num_sms;
    const int64_t wanted = round_up(ceil_div(octets, are_few ? 1 : octets_a_thread), 32);
    const int threads = std::min<int64_t>(wanted, most_threads);
    const int rows_a_block = threads == 32 && !are_few ? 4 : 1;
    walk = {rows, static_cast<int>(ceil_div(octets, threads * octets_a_thread)),
            end ? end.at<int>(0) : nullptr};
    grid = {dim3(ceil_div(rows, rows_a_block)), dim3(threads, rows_a_block)};
    is_regular &= walk.num_chunks == 1;
  }
};

// Combines a value of each of a row's threads, for all of them. `warps` is shared memory.
template <typename Combine>
__device__ __forceinline__ float combine_row(float value, float (&warps)[32],
                                             Combine combine_warp) {
  value = combine_warp(value);
  if (blockDim.x == 32) return value;
  const int lane = threadIdx.x % 32;
  if (lane == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  return combine_warp(lane < blockDim.x / 32 ? warps[lane] : 0.f);
}

// One thread's part of a chunk.
template <Type kType, int kCount, bool kRegular>
struct RowPart {
  Octet<kType> octets[kCount];

  __device__ __forceinline__ static int col(int chunk, int n) {
    return octet_col(chunk * kCount + n);
  }

  // Whether any thread has an n-th octet within that many columns.
  __device__ __forceinline__ static bool is_used(int n, int cols) {
    return !kRegular || n * blockDim.x * 8 < cols;
  }

  __device__ __forceinline__ void load(const Matrix& matrix, int row, int chunk) {
    const char* start = vector_at<kType>(matrix, row, 0);
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      if constexpr (kRegular) {
        const bool inside = col(0, n) < static_cast<int>(matrix.cols);
        octets[n] =
            inside ? Octet<kType>::load(start + col(0, n) * size_of(kType)) : Octet<kType>{};
      } else {
        octets[n] = load_octet<kType>(matrix, row, col(chunk, n));
      }
    }
  }

  // An activation's factor. Without a gate it is 1, in the octets that are used.
  __device__ __forceinline__ void load_factor(const steps::Activated& source, int row, int chunk) {
    if (source.factor) return load(source.factor, row, chunk);
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      octets[n] = Octet<kType>::from([&](int) { return is_used(n, source.x.cols) ? 1.f : 0.f; });
    }
  }

  // Converts the values to the type and the scaling of `like`. `for_each_row(put)` then calls
  // `put(target, row)` for each row that gets them. `amax` is the whole row's.
  template <typename ForEachRow>
  __device__ __forceinline__ void store(const Operand& like, float amax, bool power_of_two,
                                        int chunk, ForEachRow for_each_row) {
    const auto store_as = [&](auto type, auto by_block) {
      constexpr Type kTarget = type();
      constexpr bool kByBlock = by_block();
      const int cols = like.data.cols;
      Octet<kTarget> results[kCount];
      Scale scales[kByBlock ? kCount : 1];
      if (is_fp8(kTarget) && !kByBlock) scales[0] = Scale::of<kTarget>(amax, power_of_two);
#pragma unroll
      for (int n = 0; n < kCount; ++n) {
        if (!is_used(n, cols)) break;
        octets[n].forget_values();
        if constexpr (kByBlock) {
          const Octet<kType> own[] = {octets[n]};
          scales[n] =
              Scale::of<kTarget>(largest_of_lanes<kBlock / 8>(largest_of(own)), power_of_two);
        }
        // A value that is not finite has made its scale NaN.
        const float factor = is_fp8(kTarget) ? scales[kByBlock ? n : 0].inverse : 1.f;
        results[n] = Octet<kTarget>::from([&](int i) { return octets[n][i] * factor; });
      }
      for_each_row([&](const Operand& target, int row) {
        char* start = vector_at<kTarget>(target.data, row, 0);
        float* first_scale = target.scales.data + row * target.scales.row_stride;
        if (is_fp8(kTarget) && !kByBlock && col(chunk, 0) == 0) *first_scale = scales[0].value;
#pragma unroll
        for (int n = 0; n < kCount; ++n) {
          const int at = col(chunk, n);
          if (at >= cols) break;
          if constexpr (kRegular) {
            results[n].store(start + at * size_of(kTarget));
          } else {
            store_octet(results[n], target.data, row, at);
          }
          if (kByBlock && threadIdx.x % (kBlock / 8) == 0) {
            first_scale[at / kBlock * target.scales.col_stride] = scales[kByBlock ? n : 0].value;
          }
        }
      });
    };
    const auto by_row = [&](auto type) { store_as(type, std::false_type{}); };
    if (like.scales.scaling == Scaling::kRow) {
      with_fp8_type(like.data.type, by_row);
    } else if (like.scales.scaling == Scaling::k1x128) {
      with_fp8_type(like.data.type, [&](auto type) { store_as(type, std::true_type{}); });
    } else {
      with_16_bit_type(like.data.type, by_row);
    }
  }
};

}  // namespace fp8overlap
