// The tiles that the measuring pass and the cast work on: read from memory, or computed from what
// is read. _schedule/sources.py explains the sources.
//
// A tile's constructor starts its loads, and `compute` then leaves its results in `patches`, in the
// registers that held the inputs. Results are zero outside the source. A block needs a
// barrier between one tile and the next.
#pragma once

#include <stdexcept>
#include <tuple>
#include <vector>

#include "kernels/formulas.cuh"
#include "kernels/tile.cuh"

namespace fp8overlap {

template <Type kType>
struct StoredTile {
  static constexpr int kResults = 1, kBlocksPerSm = kType == Type::kFP32 ? 2 : 4;
  Patch<kType> patches[1];

  __device__ __forceinline__ StoredTile(const steps::Source& source, Corner corner) {
    patches[0].load(source.stored.data, corner);
    patches[0].load_scales(source.stored, corner);
  }
  __device__ __forceinline__ void compute(const steps::Source&, Corner) {}
};

// The first 128 threads each fetch one column's weight and bias, the others one row's statistics.
template <Type kType>
struct NormTile {
  static constexpr int kResults = 1, kBlocksPerSm = kType == Type::kFP32 ? 2 : 4;
  Patch<kType> patches[1];
  Element first, second;

  __device__ __forceinline__ NormTile(const steps::Source& source, Corner corner) {
    const steps::Normalized& norm = source.normalized;
    patches[0].load(norm.x, corner);
    const int line = threadIdx.x % kBlock;
    const bool of_col = threadIdx.x < kBlock;
    const int64_t row = of_col ? 0 : corner.top() + line, col = of_col ? corner.left() + line : 0;
    first = Element(of_col ? norm.weight : norm.mean, row, col);
    second = Element(of_col ? norm.bias : norm.rstd, row, col);
  }

  __device__ __forceinline__ void compute(const steps::Source& source, Corner corner) {
    __shared__ __align__(16) float weights[kBlock], biases[kBlock];
    __shared__ Moments moments[kBlock];
    const steps::Normalized& norm = source.normalized;
    const int line = threadIdx.x % kBlock;
    if (threadIdx.x < kBlock) {
      weights[line] = first.value(norm.weight.type) + weight_offset(norm);
      biases[line] = second.value(norm.bias.type);
    } else {
      moments[line] = {first.value(Type::kFP32), second.value(Type::kFP32)};
    }
    __syncthreads();
    // In two halves, so that fewer weights are in registers at once.
#pragma unroll
    for (int half = 0; half < 8; half += 4) {
      const float4 weight = *reinterpret_cast<float4*>(&weights[patch_col() + half]);
      const float4 bias = *reinterpret_cast<float4*>(&biases[patch_col() + half]);
#pragma unroll
      for (int row = 0; row < 8; ++row) {
        // Volatile, or all rows' statistics would be kept for the second half.
        const volatile Moments& stored = moments[patch_row() + row];
        const Moments of_row{stored.mean, stored.rstd};
        Octet<kType>& x = patches[0].lines[row];
        x.set_pair(half, of_row.output(x[half], weight.x, bias.x),
                   of_row.output(x[half + 1], weight.y, bias.y));
        x.set_pair(half + 2, of_row.output(x[half + 2], weight.z, bias.z),
                   of_row.output(x[half + 3], weight.w, bias.w));
      }
    }
    patches[0].clear_outside(norm.x, corner);
  }
};

// With `kGradients` its results are in the order of steps::Result; without, there is only the
// value.
template <Type kType, bool kGradients>
struct ActivationTile {
  static constexpr int kResults = kGradients ? 3 : 1;
  static constexpr int kBlocksPerSm = kType == Type::kFP32 ? 1 : 2;
  Patch<kType> patches[kGradients ? 3 : 2];  // At first x, the factor and the gradient.

  __device__ __forceinline__ ActivationTile(const steps::Source& source, Corner corner) {
    const steps::Activated& inputs = source.activated;
    patches[0].load(inputs.x, corner);
    if (inputs.factor) {
      patches[1].load(inputs.factor, corner);
    } else {
#pragma unroll
      for (auto& line : patches[1].lines) line = Octet<kType>::from([](int) { return 1.f; });
    }
    if constexpr (kGradients) patches[2].load(inputs.grad, corner);
  }

  __device__ __forceinline__ void compute(const steps::Source& source, Corner) {
    with_activation(source.activated.activation, [&](auto activation) {
    // Or the compiler unpacks all inputs ahead of the branch.
#pragma unroll
      for (auto& patch : patches) patch.forget_values();
#pragma unroll
      for (int i = 0; i < 64; i += 2) compute_pair<activation()>(i / 8, i % 8);
    });
  }

 private:
  template <steps::Activation kActivation>
  __device__ __forceinline__ void compute_pair(int row, int col) {
    float results[kResults][2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto [value, slope] = activate<kActivation>(patches[0](row, col + i));
      const float factor = patches[1](row, col + i);
      results[0][i] = value * factor;
      if constexpr (kGradients) {
        const float grad = patches[2](row, col + i);
        results[1][i] = grad * factor * slope;
        results[2][i] = grad * value;
      }
    }
#pragma unroll
    for (int i = 0; i < kResults; ++i) {
      patches[i].lines[row].set_pair(col, results[i][0], results[i][1]);
    }
  }
};

FO_ANYWHERE const Matrix& matrix_of(const steps::Source& source) {
  if (source.normalized.x) return source.normalized.x;
  return source.activated.x ? source.activated.x : source.stored.data;
}

// The jobs of one launch. Result r of the tiles with blockIdx.y == y belongs to jobs[y + r], which
// may be blank. Their source is that of jobs[y].
template <typename Job>
struct Batch {
  static constexpr unsigned kMaxJobs = 4;
  Job jobs[kMaxJobs];
  unsigned num_sources = 0;
};

template <typename Tile>
struct TileTag {
  using type = Tile;
};

// Calls `action` with a tag of the tile that yields a source.
template <typename Action>
void with_tile(const steps::Source& source, Action action) {
  with_type(matrix_of(source).type, [&](auto type) {
    constexpr Type kType = type();
    if (source.stored.data) return action(TileTag<StoredTile<kType>>{});
    if constexpr (is_fp8(kType)) {
      throw std::logic_error("norms and activations take 16- or 32-bit matrices");
    } else if (source.normalized.x) {
      action(TileTag<NormTile<kType>>{});
    } else if (source.activated.grad) {
      action(TileTag<ActivationTile<kType, true>>{});
    } else {
      action(TileTag<ActivationTile<kType, false>>{});
    }
  });
}

inline bool same_matrix(const Matrix& a, const Matrix& b) {
  return a.region == b.region && a.data == b.data && a.rows == b.rows && a.cols == b.cols &&
         a.row_stride == b.row_stride && a.col_stride == b.col_stride && a.type == b.type;
}

// Takes the jobs from `next` on that are different results of one activation.
template <typename Job>
Batch<Job> batch_of_gradients(const std::vector<Job>& jobs, size_t& next) {
  const steps::Activated& first = jobs[next].source.activated;
  Batch<Job> batch{{}, 1};
  for (; next < jobs.size(); ++next) {
    const steps::Activated& each = jobs[next].source.activated;
    Job& slot = batch.jobs[each.result];
    const bool shares = each.activation == first.activation && same_matrix(each.x, first.x) &&
                        same_matrix(each.factor, first.factor) &&
                        (!each.grad || same_matrix(each.grad, first.grad));
    if (!shares || slot.source.activated.x) break;
    slot = jobs[next];
  }
  batch.jobs[0].source.activated = first;
  return batch;
}

// Calls `action(batch, tag of its tile)` for as few launches as the jobs need.
template <typename Job, typename Action>
void for_each_batch(const std::vector<Job>& jobs, Action action) {
  const auto form = [](const steps::Source& source) {
    return std::tuple(matrix_of(source).type, !source.stored.data, !source.normalized.x,
                      !source.activated.grad);
  };
  for (size_t next = 0; next < jobs.size();) {
    const steps::Source& source = jobs[next].source;
    Batch<Job> batch;
    if (source.activated.grad) {
      batch = batch_of_gradients(jobs, next);
    } else {
      while (next < jobs.size() && batch.num_sources < batch.kMaxJobs &&
             form(jobs[next].source) == form(source)) {
        batch.jobs[batch.num_sources++] = jobs[next++];
      }
    }
    with_tile(source, [&](auto tag) { action(batch, tag); });
  }
}

}  // namespace fp8overlap
