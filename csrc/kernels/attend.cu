// Attention for one new token of each sequence. Its time is that of reading the cache once.
//
// A cluster of blocks takes one key-value head with up to eight of its query heads. Its warps take
// turns along the keys, 16 at a time, and each keeps a running softmax. Their results are merged in
// a fixed order. So the bits repeat, and do not depend on how much room the cache has left.
//
// Keys and values go from memory straight into the registers of mma.sync. A sum over features may
// take them in any order, so every lane loads 16 adjacent bytes.
#include <cooperative_groups.h>

#include <algorithm>

#include "cuda/clusters.h"
#include "cuda/context.h"
#include "kernels/formulas.cuh"
#include "kernels/launch.cuh"

namespace fp8overlap {
namespace {

constexpr int kHeads = 8, kKeys = 16, kMaxSplits = 8;
// A softmax starts from this maximum. With -infinity, a warp without keys would compute NaN.
constexpr float kLowest = -1e30f;
// As many as have registers on one SM, for heads of up to that many features.
constexpr int most_warps(int width) { return width <= 128 ? 12 : 8; }

struct AttendParams {
  steps::Attend step;
  int kv_heads, group, head_tiles, splits, capacity;
};

// A head's softmax over some of the keys, not yet divided by its total.
template <int kWidth>
struct alignas(16) Partial {
  float sums[kWidth];
  float largest, total;
};

template <Type kType>
__device__ __forceinline__ void mma(float (&sums)[4], uint4 a, uint32_t b0, uint32_t b1) {
#define FO_MMA(types)                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types                         \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (kType == Type::kBF16) {
    FO_MMA("bf16.bf16");
  } else {
    FO_MMA("f16.f16");
  }
}

// Four features of a head, merged from several partial results.
struct Merged {
  float4 sums{};
  float largest = kLowest, total = 0;

  template <int kWidth>
  __device__ __forceinline__ void add(const Partial<kWidth>& part, int col) {
    const float4 more = *reinterpret_cast<const float4*>(&part.sums[col]);
    const float top = fmaxf(largest, part.largest);
    const float own = fast_exp2(largest - top), other = fast_exp2(part.largest - top);
    sums = {sums.x * own + more.x * other, sums.y * own + more.y * other,
            sums.z * own + more.z * other, sums.w * own + more.w * other};
    total = total * own + part.total * other, largest = top;
  }
};

// Heads have at most kWidth features.
template <Type kType, int kWidth>
class Block {
 public:
  __device__ __forceinline__ Block(const AttendParams& params, Partial<kWidth>* partials)
      : params_(params),
        step_(params.step),
        partials_(partials),
        width_(params.step.keys.cols),
        split_(blockIdx.x % params.splits),
        head_tile_(blockIdx.x / params.splits % params.head_tiles),
        kv_head_(blockIdx.x / params.splits / params.head_tiles % params.kv_heads),
        sequence_(blockIdx.x / params.splits / params.head_tiles / params.kv_heads),
        num_heads_(min(kHeads, params.group - head_tile_ * kHeads)) {}

  __device__ __forceinline__ void run() {
    // The previous kernel may still write the position or the cache. L2 stays coherent all the
    // same.
    last_ = last_key();
    prefetch(first_key()), prefetch(first_key() + key_stride());
    wait_for_prerequisites();
    launch_dependents();
    last_ = last_key();
    walk();
    if (step_.position && split_ == 0 && head_tile_ == 0) append();
    __syncthreads();
    merge();
  }

 private:
  using Eight = Octet<kType>;

  __device__ __forceinline__ int last_key() const {
    if (!step_.position) return params_.capacity - 1;
    const int64_t position = *step_.position.at<const volatile int64_t>(0);
    return clamped(position - step_.first_position, params_.capacity - 1);
  }
  // This warp's first key, and how far apart its turns are.
  __device__ __forceinline__ int first_key() const {
    return (threadIdx.x / 32 * params_.splits + split_) * kKeys;
  }
  __device__ __forceinline__ int key_stride() const {
    return blockDim.x / 32 * params_.splits * kKeys;
  }

  // Brings a turn's keys and values into L2.
  __device__ __forceinline__ void prefetch(int first) const {
    const int num_bytes = min(kKeys, last_ + 1 - first) * 2 * width_;
    for (int at = threadIdx.x % 32 * 128; at < num_bytes; at += 32 * 128) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(cached(step_.keys, first) + at));
      asm volatile("prefetch.global.L2 [%0];" ::"l"(cached(step_.values, first) + at));
    }
  }

  __device__ __forceinline__ Eight load(const char* row, int col) const {
    return col < width_ ? Eight::load(row + 2 * col) : Eight{};
  }
  __device__ __forceinline__ char* cached(const Matrix& cache, int key) const {
    const int64_t head = int64_t{sequence_} * params_.kv_heads + kv_head_;
    return vector_at<kType>(cache, head * params_.capacity + key, 0);
  }
  __device__ __forceinline__ const char* fresh(const Matrix& matrix) const {
    return vector_at<kType>(matrix, sequence_, kv_head_ * width_);
  }
  // Nobody reads the new token from the cache, which another block may not have written yet.
  __device__ __forceinline__ const char* row_of(const Matrix& cache, const Matrix& new_rows,
                                                int key) const {
    return key >= last_ && step_.position ? fresh(new_rows) : cached(cache, min(key, last_));
  }
  __device__ __forceinline__ int first_col(int head) const {
    return (kv_head_ * params_.group + head_tile_ * kHeads + head) * width_;
  }

  __device__ __forceinline__ void append() const {
    const int col = 8 * threadIdx.x;
    if (col >= width_) return;
    load(fresh(step_.key), col).store(cached(step_.keys, last_) + 2 * col);
    load(fresh(step_.value), col).store(cached(step_.values, last_) + 2 * col);
  }

  // A quad of lanes has the scores of one head, and each of its lanes those of four keys. In the
  // second product the features are the rows, and a lane has the sums of two heads.
  __device__ __forceinline__ void walk() const {
    const int quad = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    const char* query_row =
        vector_at<kType>(step_.query, sequence_, first_col(min(quad, num_heads_ - 1)));
    Eight query[kWidth / 32];
#pragma unroll
    for (int n = 0; n < kWidth / 32; ++n) query[n] = load(query_row, 32 * n + 4 * pair);
    const uint8_t* mask = step_.mask ? step_.mask.at<uint8_t>(sequence_) : nullptr;
    const float factor = step_.scale * 1.442695041f;
    float sums[kWidth / 16][4] = {}, largest = kLowest, total = 0;
#pragma unroll 1
    for (int first = first_key(); first <= last_; first += key_stride()) {
      prefetch(first + 2 * key_stride());
      Eight keys[2][kWidth / 32], values[4][kWidth / 64];
      bool is_seen[4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const char* row = row_of(step_.keys, step_.key, first + 8 * i + quad);
#pragma unroll
        for (int n = 0; n < kWidth / 32; ++n) keys[i][n] = load(row, 32 * n + 4 * pair);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int key = first + i / 2 * 8 + pair + i % 2;
        const char* row = row_of(step_.values, step_.value, key);
#pragma unroll
        for (int n = 0; n < kWidth / 64; ++n) values[i][n] = load(row, 64 * n + 8 * quad);
        is_seen[i] = key <= last_ && (!mask || __ldcg(mask + key));
      }
      float products[2][4] = {}, scores[4], top = largest;
#pragma unroll
      for (int n = 0; n < kWidth / 16; ++n) {
        const uint32_t* of_query = query[n / 2].words + n % 2 * 2;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint32_t* of_key = keys[i][n / 2].words + n % 2 * 2;
          mma<kType>(products[i], {of_query[0], 0, of_query[1], 0}, of_key[0], of_key[1]);
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        scores[i] = is_seen[i] ? products[i / 2][i % 2] * factor : -INFINITY;
        top = fmaxf(top, scores[i]);
      }
      top = combine_lanes<4>(top, [](float a, float b) { return fmaxf(a, b); });
      const float decay = fast_exp2(largest - top);
      largest = top, total *= decay;
#pragma unroll
      for (float& score : scores) total += score = fast_exp2(score - top);
      const float decays[] = {__shfl_sync(~0u, decay, 4 * pair),
                              __shfl_sync(~0u, decay, 4 * pair + 4)};
      const uint32_t low = pack_pair<kType>(scores[0], scores[1]);
      const uint32_t high = pack_pair<kType>(scores[2], scores[3]);
#pragma unroll
      for (int n = 0; n < kWidth / 16; ++n) {
        const auto of_two_keys = [&](int i, uint32_t halves) {
          return __byte_perm(values[i][n / 4].words[n % 4], values[i + 1][n / 4].words[n % 4],
                             halves);
        };
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[n][i] *= decays[i % 2];
        mma<kType>(sums[n],
                   {of_two_keys(0, 0x5410), of_two_keys(0, 0x7632), of_two_keys(2, 0x5410),
                    of_two_keys(2, 0x7632)},
                   low, high);
      }
    }
    total = combine_lanes<4>(total, plus);
    Partial<kWidth>* own = partials_ + threadIdx.x / 32 * num_heads_;
    if (pair == 0 && quad < num_heads_) own[quad].largest = largest, own[quad].total = total;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (pair + i >= num_heads_) continue;
#pragma unroll
      for (int n = 0; n < kWidth / 16; n += 2) {
        *reinterpret_cast<float4*>(&own[pair + i].sums[n / 4 * 64 + 8 * quad + n % 4 * 2]) = {
            sums[n][i], sums[n][i + 2], sums[n + 1][i], sums[n + 1][i + 2]};
      }
    }
  }

  // First over the block's warps, and then over the cluster's blocks.
  __device__ __forceinline__ void merge() const {
    const int num_warps = blockDim.x / 32, quads = width_ / 4, num_items = num_heads_ * quads;
    const int busy_warps =
        min(num_warps, (last_ / kKeys + params_.splits - split_) / params_.splits);
    Partial<kWidth>* of_block = partials_ + num_warps * num_heads_;
    for (int item = threadIdx.x; item < num_items; item += blockDim.x) {
      const int head = item / quads, col = item % quads * 4;
      Merged merged;
#pragma unroll 4
      for (int warp = 0; warp < busy_warps; ++warp) {
        merged.add(partials_[warp * num_heads_ + head], col);
      }
      if (params_.splits == 1) store(merged, head, col);
      *reinterpret_cast<float4*>(&of_block[head].sums[col]) = merged.sums;
      if (col == 0) of_block[head].largest = merged.largest, of_block[head].total = merged.total;
    }
#if __CUDA_ARCH__ >= 900
    if (params_.splits == 1) return;
    const auto cluster = cooperative_groups::this_cluster();
    cluster.sync();
    for (int item = threadIdx.x * params_.splits + split_; item < num_items;
         item += blockDim.x * params_.splits) {
      const int head = item / quads, col = item % quads * 4;
      Merged merged;
#pragma unroll 4
      for (int block = 0; block < params_.splits; ++block) {
        merged.add(*cluster.map_shared_rank(of_block + head, block), col);
      }
      store(merged, head, col);
    }
    // A block's shared memory must outlive its partners' reads. This does not wait for the stores.
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
  }

  // A token that may see no key gets zeros.
  __device__ __forceinline__ void store(const Merged& merged, int head, int col) const {
    const float share = merged.total == 0 ? 0 : 1 / merged.total;
    const float4 sums = merged.sums;
    *reinterpret_cast<uint2*>(vector_at<kType>(step_.out, sequence_, first_col(head) + col)) = {
        pack_pair<kType>(sums.x * share, sums.y * share),
        pack_pair<kType>(sums.z * share, sums.w * share)};
  }

  const AttendParams& params_;
  const steps::Attend& step_;
  Partial<kWidth>* const partials_;
  const int width_, split_, head_tile_, kv_head_, sequence_, num_heads_;
  int last_;  // The last key that counts.
};

template <Type kType, int kWidth>
__global__ void __launch_bounds__(32 * most_warps(kWidth), 1)
    attend(const __grid_constant__ AttendParams params) {
  extern __shared__ __align__(16) char memory[];
  Block<kType, kWidth>(params, reinterpret_cast<Partial<kWidth>*>(memory)).run();
}

template <int kWidth>
void launch_width(AttendParams& params, cudaStream_t stream) {
  const int num_sms = current_device_info().num_sms;
  const int clusters = params.step.query.rows * params.kv_heads * params.head_tiles;
  const int most_splits = params.step.in_clusters ? std::min(kMaxSplits, largest_cluster()) : 1;
  params.splits = 1;
  while (2 * params.splits <= std::min(most_splits, num_sms / clusters)) params.splits *= 2;
  // With more blocks than SMs, smaller blocks share one.
  const int warps = most_warps(kWidth) / std::min<int>(ceil_div(clusters, num_sms), 3);
  const int shared_bytes = (warps + 1) * std::min(kHeads, params.group) * sizeof(Partial<kWidth>);
  const bool is_bf16 = params.step.query.type == Type::kBF16;
  launch(is_bf16 ? attend<Type::kBF16, kWidth> : attend<Type::kFP16, kWidth>,
         "launching the attention",
         {dim3(clusters * params.splits), dim3(32 * warps), shared_bytes, params.splits}, stream,
         params);
}

}  // namespace

void steps::Attend::queue(const Context& context) const {
  AttendParams params{*this, kv_heads};
  params.group = query.cols / keys.cols / kv_heads;
  params.head_tiles = ceil_div(params.group, kHeads);
  params.capacity = keys.rows / query.rows / kv_heads;
  (keys.cols <= 64    ? launch_width<64>
   : keys.cols <= 128 ? launch_width<128>
                      : launch_width<256>)(params, context.stream);
}

}  // namespace fp8overlap
