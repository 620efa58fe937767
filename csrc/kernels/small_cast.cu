// Measures and casts a small matrix in one launch, with the bits of amax.cu and cast.cu. It is
// written for latency: a thread casts only a few octets, and no block waits for another cluster.
// Instead, all who need a scale measure it for themselves, from L2. For a row's scale a block
// scans that row; for a tensor's, the blocks of each cluster share a scan of the whole matrix.
#include <cooperative_groups.h>

#include <algorithm>

#include "cuda/clusters.h"
#include "cuda/context.h"
#include "kernels/launch.cuh"
#include "kernels/tile.cuh"

namespace fp8overlap {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / 32;
constexpr int kMaxOctets = 4;  // That a thread casts.
constexpr int kMaxCluster = 8;
constexpr int kOctetsPerScale = kBlock / 8;

struct SmallCastParams {
  Matrix source;
  Operand target;
  Scaling measured;  // kNone if the scales are given.
  // Threads are dealt the target's octets in order, as if its rows had this many.
  uint32_t octets_per_row;
  int octets_per_thread;
  int cluster_blocks;
  bool power_of_two;
};

// Zero outside the matrix. `kInVectors` says that its rows are whole, aligned octets.
template <Type kType, bool kInVectors>
__device__ __forceinline__ Octet<kType> load(const Matrix& matrix, uint32_t row, uint32_t col) {
  if constexpr (kInVectors) {
    if (row >= static_cast<uint32_t>(matrix.rows) || col >= static_cast<uint32_t>(matrix.cols)) {
      return {};
    }
    return Octet<kType>::load(matrix.data + (row * matrix.row_stride + col) * size_of(kType));
  } else {
    return gather_octet<kType>(matrix, row, col);
  }
}

// A running maximum of magnitudes. They order as their bits do, so nothing has to be unpacked.
template <Type kType>
struct Largest {
  uint32_t bits = 0;

  __device__ __forceinline__ void add(const Octet<kType>& octet) {
#pragma unroll
    for (uint32_t word : octet.words) {
      bits =
          kType == Type::kFP32 ? max(bits, word & 0x7fffffffu) : __vmaxu2(bits, word & 0x7fff7fffu);
    }
  }

  __device__ __forceinline__ float value() const {
    if constexpr (kType == Type::kFP32) {
      return __uint_as_float(bits);
    } else {
      const float2 pair = unpack_pair<kType>(bits);
      return larger(pair.x, pair.y);
    }
  }
};

// This thread's share of the largest magnitude of some rows, which its cluster scans together.
template <Type kType, bool kInVectors>
__device__ __forceinline__ float scan(const SmallCastParams& params, uint32_t top,
                                      uint32_t bottom) {
  constexpr int kInFlight = !kInVectors ? 1 : kType == Type::kFP32 ? 2 : 8;
  const uint32_t per_row = (static_cast<uint32_t>(params.source.cols) + 7) / 8;
  const uint32_t first = blockIdx.x % params.cluster_blocks * kThreads + threadIdx.x;
  const uint32_t step = params.cluster_blocks * kThreads;
  const uint32_t row_step = step / per_row, col_step = step % per_row;
  Largest<kType> largest;
  for (uint32_t row = top + first / per_row, col = first % per_row; row < bottom;) {
    Octet<kType> octets[kInFlight];
#pragma unroll
    for (Octet<kType>& octet : octets) {
      octet = row < bottom ? load<kType, kInVectors>(params.source, row, 8 * col) : Octet<kType>{};
      row += row_step, col += col_step;
      if (col >= per_row) ++row, col -= per_row;
    }
#pragma unroll
    for (const Octet<kType>& octet : octets) largest.add(octet);
  }
  return largest.value();
}

// No block may store to another's shared memory before that one has started.
__device__ __forceinline__ void meet_cluster([[maybe_unused]] int cluster_blocks) {
#if __CUDA_ARCH__ >= 900
  if (cluster_blocks > 1) cooperative_groups::this_cluster().sync();
#endif
}

// The largest magnitude of all threads: each warp gives its own to every block.
__device__ __forceinline__ float largest_of_cluster(float magnitude, int cluster_blocks) {
  __shared__ float of_warps[kMaxCluster * kWarps];
  const int lane = threadIdx.x % 32;
  float* mine = &of_warps[blockIdx.x % cluster_blocks * kWarps + threadIdx.x / 32];
  magnitude = largest_of_lanes<32>(magnitude);
  if (cluster_blocks == 1) {
    if (lane == 0) *mine = magnitude;
    __syncthreads();
  } else {
#if __CUDA_ARCH__ >= 900
    const auto cluster = cooperative_groups::this_cluster();
    if (lane < cluster_blocks) *cluster.map_shared_rank(mine, lane) = magnitude;
    cluster.sync();
#endif
  }
  for (int warp = lane; warp < cluster_blocks * kWarps; warp += 32) {
    magnitude = larger(magnitude, of_warps[warp]);
  }
  return largest_of_lanes<32>(magnitude);
}

template <Type kSource, Type kTarget>
__device__ __forceinline__ void store(const Octet<kSource>& values, float scale, const Matrix& out,
                                      uint32_t row, uint32_t col) {
  const float inverse = __frcp_rn(scale);
  const auto octet = Octet<kTarget>::from([&](int i) { return scaled(values[i], inverse); });
  char* at = out.data + row * out.row_stride + col;
  const int count = min(static_cast<uint32_t>(out.cols) - col, 8u);
  if (count == 8 && reinterpret_cast<uintptr_t>(at) % 8 == 0) return octet.store(at);
  const uint64_t bits = uint64_t{octet.words[1]} << 32 | octet.words[0];
#pragma unroll 1
  for (int i = 0; i < count; ++i) at[i] = static_cast<char>(bits >> 8 * i);
}

template <Type kSource, Type kTarget, bool kInVectors>
__global__ void __launch_bounds__(kThreads, 2)
    small_cast(const __grid_constant__ SmallCastParams params) {
  const Matrix& out = params.target.data;
  const Scaling measured = params.measured;
  uint32_t rows[kMaxOctets], cols[kMaxOctets];
#pragma unroll
  for (int i = 0; i < kMaxOctets; ++i) {
    const uint32_t index = (blockIdx.x * params.octets_per_thread + i) * kThreads + threadIdx.x;
    rows[i] = i < params.octets_per_thread ? index / params.octets_per_row : UINT32_MAX;
    cols[i] = index % params.octets_per_row * 8;
  }
  meet_cluster(params.cluster_blocks);
  wait_for_prerequisites();
  launch_dependents();

  Octet<kSource> octets[kMaxOctets];
#pragma unroll
  for (int i = 0; i < kMaxOctets; ++i) {
    octets[i] = load<kSource, kInVectors>(params.source, rows[i], cols[i]);
  }
  float scale = 0;
  if (measured == Scaling::kTensor || measured == Scaling::kRow) {
    const bool whole = measured == Scaling::kTensor;  // Otherwise a block has only one row.
    const float share = scan<kSource, kInVectors>(params, whole ? 0 : rows[0],
                                                  whole ? params.source.rows : rows[0] + 1);
    const float amax = largest_of_cluster(share, params.cluster_blocks);
    scale = scale_for<kTarget>(amax, params.power_of_two);
    if (cols[0] == 0 && (!whole || rows[0] == 0)) *params.target.scales.at(rows[0]) = scale;
  }
#pragma unroll
  for (int i = 0; i < kMaxOctets; ++i) {
    if (i == params.octets_per_thread) break;
    if (measured == Scaling::k1x128) {
      Largest<kSource> largest;
      largest.add(octets[i]);
      const float amax = largest_of_lanes<kOctetsPerScale>(largest.value());
      scale = scale_for<kTarget>(amax, params.power_of_two);
    }
    if (rows[i] >= out.rows || cols[i] >= out.cols) continue;
    float* scale_at = params.target.scales.at(rows[i], cols[i] / kBlock);
    if (measured == Scaling::kNone) scale = __ldcg(scale_at);
    if (measured == Scaling::k1x128 && cols[i] % kBlock == 0) *scale_at = scale;
    store<kSource, kTarget>(octets[i], scale, out, rows[i], cols[i]);
  }
}

// Sets how threads share the work, and returns the number of blocks.
int64_t deal(SmallCastParams& params) {
  const DeviceInfo& device = current_device_info();
  const Matrix& out = params.target.data;
  int64_t per_row = ceil_div(out.cols, kBlock) * kOctetsPerScale;
  const int64_t octets = out.rows * per_row;
  const auto spread = [](int64_t count, int64_t blocks) {
    return std::min<int64_t>(ceil_div(count, blocks * kThreads), kMaxOctets);
  };
  params.cluster_blocks = 1;
  if (params.measured == Scaling::kRow) {
    params.octets_per_thread = spread(per_row, 1);
    per_row = round_up(per_row, params.octets_per_thread * kThreads);
  } else if (params.measured == Scaling::kTensor) {
    // As few clusters as will do, since each reads everything.
    if (octets > kMaxOctets * kThreads && device.capability >= 90) {
      params.cluster_blocks = std::min(kMaxCluster, largest_cluster());
    }
    params.octets_per_thread = spread(octets, params.cluster_blocks);
  } else {
    params.octets_per_thread = spread(octets, device.num_sms);
  }
  params.octets_per_row = per_row;
  const int64_t blocks = ceil_div(out.rows * per_row, params.octets_per_thread * kThreads);
  return round_up(blocks, params.cluster_blocks);
}

template <Type kSource, Type kTarget>
auto kernel_for(const Matrix& source) {
  const uintptr_t starts = reinterpret_cast<uintptr_t>(source.data) | source.leading_bytes();
  const bool in_vectors = source.col_stride == 1 && source.cols % 8 == 0 && starts % 16 == 0;
  return in_vectors ? small_cast<kSource, kTarget, true> : small_cast<kSource, kTarget, false>;
}

}  // namespace

void steps::SmallCast::queue(const Context& context) const {
  SmallCastParams params{source, target, given ? Scaling::kNone : target.scales.scaling};
  params.power_of_two = power_of_two;
  const dim3 blocks(deal(params));
  with_type(source.type, [&](auto type) {
    if constexpr (is_fp8(type())) {
      throw std::logic_error("a small cast takes no FP8 source");
    } else {
      const auto kernel = target.data.type == Type::kE4M3 ? kernel_for<type(), Type::kE4M3>(source)
                                                          : kernel_for<type(), Type::kE5M2>(source);
      launch(kernel, "casting to FP8", {blocks, kThreads, 0, params.cluster_blocks}, context.stream,
             params);
    }
  });
}

}  // namespace fp8overlap
