// Adds partial sums in FP32 as they arrive. Between arrivals the running sums stay in shared
// memory, so after the last one only that part is read. The order of the additions is fixed, so
// the bits do not depend on the timing. If an attempt gives up, its completion starts afresh.
#include <algorithm>
#include <stdexcept>

#include "cuda/context.h"
#include "kernels/attempt.cuh"
#include "kernels/launch.cuh"
#include "kernels/numbers.cuh"

namespace fp8overlap {
namespace {

constexpr int kThreads = 896;
constexpr int kBatch = 4;  // Octets that a thread has in flight.
constexpr int kBatchBytes = kThreads * kBatch * 8 * sizeof(float);

struct ReduceParams {
  struct Part {
    const char* data;
    const float* scales;  // For E4M3 parts: 1x128, by column.
    const uint32_t* flag;
    int64_t row_bytes;
    int32_t scale_stride;
    Type type;
  };
  Attempt attempt;
  Part parts[kMaxRanks];
  int num_parts;
  int num_kept;  // Batches whose running sums fit shared memory.
  const char* bias;
  Matrix out;
};

// Waits a while for part `done`, and returns how many parts from the first on have arrived.
__device__ int await_parts(const ReduceParams& params, int done) {
  const int part = threadIdx.x;
  int arrived = 0;
  if (part < 32) {
    const uint32_t* flag = part < params.num_parts ? params.parts[part].flag : nullptr;
    const bool late = flag && part == done && !wait_briefly(*flag, params.attempt.patience_ns);
    __syncwarp();
    const bool missing =
        late || part >= params.num_parts || (part > done && flag && !load_acquire(*flag));
    arrived = __clz(__brev(__ballot_sync(~0u, missing)));
  }
  return __syncthreads_count(part < arrived);
}

struct Batch {
  float sums[kBatch][8];
  uint32_t rows[kBatch], cols[kBatch];
  bool live[kBatch];

  __device__ __forceinline__ Batch(const Matrix& out, int index, float start) {
    const uint32_t per_row = ceil_div(out.cols, 8);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t octet =
          ((index * kBatch + i) * gridDim.x + blockIdx.x) * kThreads + threadIdx.x;
      rows[i] = octet / per_row;
      cols[i] = octet % per_row * 8;
      live[i] = rows[i] < out.rows;
      for (float& sum : sums[i]) sum = start;
    }
  }

  template <Type kType>
  __device__ __forceinline__ void add(const ReduceParams::Part& part, uint32_t width) {
    constexpr int kAtOnce = kType == Type::kFP32 ? kBatch / 2 : kBatch;
#pragma unroll
    for (int first = 0; first < kBatch; first += kAtOnce) {
      Octet<kType> octets[kAtOnce] = {};
      float scales[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const uint32_t row = rows[first + i], col = cols[first + i];
        if (!live[first + i]) continue;
        const char* at = part.data + row * part.row_bytes + int64_t{col} * size_of(kType);
        octets[i] = Octet<kType>::load(at, col + 4 < width);
        if (is_fp8(kType)) {
          scales[i] = __ldcg(part.scales + row + int64_t{part.scale_stride} * (col / kBlock));
        }
      }
#pragma unroll
      for (int i = 0; i < kAtOnce * 8; ++i) {
        const float value = octets[i / 8][i % 8];
        sums[first + i / 8][i % 8] += is_fp8(kType) ? value * scales[i / 8] : value;
      }
    }
  }

  __device__ __forceinline__ void add(const ReduceParams::Part& part, uint32_t width) {
    if (is_fp8(part.type)) return add<Type::kE4M3>(part, width);
    with_wide_type(part.type, [&](auto type) { add<type()>(part, width); });
  }

  // A last batch that is nearly empty would wait for memory once a part.
  __device__ __forceinline__ void prefetch_first(const ReduceParams::Part& part) const {
    if (!live[0]) return;
    const char* at = part.data + rows[0] * part.row_bytes + int64_t{cols[0]} * size_of(part.type);
    asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
  }

  template <bool kSave>
  __device__ __forceinline__ void exchange(float4* kept) {
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i) {
      float* sum = &sums[i / 2][i % 2 * 4];
      float4& slot = kept[i * kThreads + threadIdx.x];
      if (kSave) {
        slot = {sum[0], sum[1], sum[2], sum[3]};
      } else {
        const float4 value = slot;
        sum[0] = value.x, sum[1] = value.y, sum[2] = value.z, sum[3] = value.w;
      }
    }
  }

  __device__ __forceinline__ void store(const Matrix& out) {
    with_wide_type(out.type, [&](auto type) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (!live[i]) continue;
        Octet<type()>::from([&](int j) {
          return sums[i][j];
        }).store(out.at<char>(rows[i], cols[i]), cols[i] + 4 < out.cols);
      }
    });
  }
};

__global__ void __launch_bounds__(kThreads, 1) reduce(const __grid_constant__ ReduceParams params) {
  extern __shared__ float4 kept[];
  if (is_needless(params.attempt)) return;
  wait_for_prerequisites();
  const Matrix& out = params.out;
  const int num_batches = ceil_div(out.rows * ceil_div(out.cols, 8), gridDim.x * kThreads * kBatch);
  for (int done = 0;;) {
    const int arrived = await_parts(params, done);
    const bool last = arrived == params.num_parts;
    if (last) {
      launch_dependents();
    } else if (arrived == done) {
      *params.attempt.unfinished = 1;
      return;
    }
    // Batches for which shared memory has no room wait for the last part.
    for (int index = 0; index < (last ? num_batches : params.num_kept); ++index) {
      Batch batch(out, index, params.num_parts ? -0.f : 0.f);  // -0.0 keeps even a zero's sign.
      float4* slots = kept + index * (kBatchBytes / sizeof(float4));
      const int first = index < params.num_kept ? done : 0;
      for (int part = first + 1; part < arrived && index == num_batches - 1; ++part) {
        batch.prefetch_first(params.parts[part]);
      }
      if (first) batch.exchange<false>(slots);
      for (int part = first; part < arrived; ++part) batch.add(params.parts[part], out.cols);
      if (last) {
        if (params.bias) batch.add({params.bias, nullptr, nullptr, 0, 0, out.type}, out.cols);
        batch.store(out);
      } else {
        batch.exchange<true>(slots);
      }
    }
    if (last) return;
    done = arrived;
  }
}

}  // namespace

void steps::Reduce::queue(const Context& context) const {
  const int64_t octets = out.rows * ceil_div(out.cols, 8);
  if (octets > INT32_MAX) throw std::invalid_argument("the output is too large. Split the call.");
  std::vector<ReduceParams::Part> listed;
  ReduceParams params{};
  for (const auto& [data, scales] : parts) {
    const Flag& flag = waits.at(listed.size());
    listed.push_back({data.data, scales.data, context.address_of(flag), data.leading_bytes(),
                      static_cast<int32_t>(scales.col_stride), data.type});
    if (flag) params.attempt = context.attempt(flag, patience_us);
  }
  const DeviceInfo& device = current_device_info();
  const int64_t blocks = std::clamp<int64_t>(ceil_div(octets, kThreads), 1, device.num_sms);
  const int64_t num_batches = patience_us ? ceil_div(octets, blocks * kThreads * kBatch) : 0;
  params.num_parts = copy_list(listed, params.parts);
  params.num_kept = std::min<int64_t>(num_batches, device.shared_bytes / kBatchBytes);
  params.bias = bias.data;
  params.out = out;
  launch(reduce, "adding partial sums", {dim3(blocks), kThreads, params.num_kept * kBatchBytes},
         context.stream, params);
}

}  // namespace fp8overlap
