// The protocol's own kernels: Begin, Poll and Finish. In a call's first and last, lane p of the
// first warp deals with peer p.
#include <algorithm>

#include "kernels/flags.cuh"
#include "kernels/kernels.h"
#include "kernels/launch.cuh"

namespace fp8overlap {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxShareBlocks = 64;

__device__ bool has_failed(const Peers& peers) {
  const int lane = threadIdx.x;
  if (lane < peers.world) return load_relaxed(peers.inboxes[lane].failed);
  return lane == kMaxRanks && peers.waits_on_page && load_relaxed(peers.page->failed);
}

FO_ANYWHERE bool is_dense_in_vectors(const Matrix& matrix) {
  return matrix.col_stride == 1 && matrix.row_stride == matrix.cols &&
         (matrix.rows * matrix.line_bytes() | reinterpret_cast<uintptr_t>(matrix.data)) % 16 == 0;
}

FO_ANYWHERE bool repeats_one_value(const Matrix& matrix) {
  return matrix.cols == 1 && matrix.row_stride == 0;
}

// A share is either dense, or FP32 with any strides.
__device__ void store_share(const BeginParams& params, const BeginParams::Share& share) {
  const Matrix &source = share.source, &target = share.target;
  const auto store = [&](auto* local, auto value) {
    if (!share.for_all_ranks) *local = value;
    for (int peer = 0; share.for_all_ranks && peer < params.peers.world; ++peer) {
      char* there = reinterpret_cast<char*>(local) + params.heap_distances[peer];
      *reinterpret_cast<decltype(local)>(there) = value;
    }
  };
  const int64_t first = blockIdx.x * kThreads + threadIdx.x, step = gridDim.x * kThreads;
  if (repeats_one_value(source)) {
    const float value = *source.at<float>(0);
    for (int64_t row = first; row < source.rows; row += step) store(target.at<float>(row), value);
  } else if (is_dense_in_vectors(source) && is_dense_in_vectors(target)) {
    for (int64_t i = first; i < source.rows * source.line_bytes() / 16; i += step) {
      store(target.at<uint4>(0) + i, source.at<uint4>(0)[i]);
    }
  } else {
    for (int64_t i = first; i < source.rows * source.cols; i += step) {
      const int64_t row = i % source.rows, col = i / source.rows;
      store(target.at<float>(row, col), *source.at<float>(row, col));
    }
  }
}

// True in one block, once the stores of all blocks are visible to every rank.
__device__ bool is_last_block(DeviceState& state) {
  __threadfence_system();
  __syncthreads();
  const bool last =
      threadIdx.x == 0 && atomicInc(&state.blocks_done, gridDim.x - 1) == gridDim.x - 1;
  if (last) __threadfence_system();
  return __syncthreads_or(last);
}

__global__ void __launch_bounds__(kThreads) begin_call(const __grid_constant__ BeginParams params) {
  wait_for_prerequisites();
  const Peers& peers = params.peers;
  DeviceState& state = *peers.state;
  const int lane = threadIdx.x;
  const bool has_peer = lane < peers.world && lane != peers.rank;
  const uint64_t stamp = make_stamp(state.count + 1, params.signature);
  const bool overlaps = state.in_call;
  bool failed = has_failed(peers);
  if (has_peer) failed |= !wait_for(peers, peers.inboxes[lane].acknowledged);
  failed = __syncthreads_or(failed);
  // Acknowledgements in the page may have come from the watchdog.
  if (peers.inboxes == peers.page->inboxes[peers.rank])
    failed |= __syncthreads_or(has_failed(peers));
  launch_dependents();
  for (int i = 0; i < params.num_shares && !failed; ++i) {
    store_share(params, params.shares[i]);
  }
  if ((gridDim.x > 1 || params.announce) && !is_last_block(state)) return;

  if (lane < kNumChannels * kMaxRanks) state.local_flags[lane / kMaxRanks][lane % kMaxRanks] = 0;
  if (failed || overlaps) {
    if (lane == 0) give_up(peers, Cause::kOverlap);  // An earlier cause stands.
    return;
  }
  if (lane == peers.rank) {
    store_relaxed(peers.page->ranks[lane].begun, stamp);
    state.stamp = stamp;
    state.count = count_in(stamp);
    state.in_call = 1;
  } else if (has_peer) {
    store_relaxed(peers.inboxes[lane].acknowledged, 0);
    store_relaxed(peers.outboxes[lane]->stamp, stamp);
    if (params.announce) store_release(peers.outboxes[lane]->ready[0], 1);
  }
}

__global__ void __launch_bounds__(kMaxRanks) poll(const __grid_constant__ PollParams params) {
  wait_for_prerequisites();
  if (const uint32_t* flag = params.flags[threadIdx.x]) wait_for(params.peers, *flag);
  __syncthreads();
  launch_dependents();
}

// All bits set is NaN in every type.
__device__ void poison(const Matrix& out) {
  const int64_t words = out.line_bytes() / 16;
  for (int64_t i = threadIdx.x; i < out.rows * words; i += kThreads) {
    out.at<uint4>(i / words)[i % words] = {~0u, ~0u, ~0u, ~0u};
  }
}

__global__ void __launch_bounds__(kThreads)
    finish_call(const __grid_constant__ FinishParams params) {
  wait_for_prerequisites();
  const Peers& peers = params.peers;
  const int lane = threadIdx.x;
  const bool has_peer = lane < peers.world && lane != peers.rank;
  const uint64_t stamp = peers.state->stamp;
  const bool disagrees = has_peer && load_relaxed(peers.inboxes[lane].stamp) != stamp;
  if (__syncthreads_or(has_failed(peers) || disagrees)) {
    if (lane == 0) give_up(peers, Cause::kMismatch);  // An earlier cause stands.
    for (int i = 0; i < params.num_outputs; ++i) poison(params.outputs[i]);
  } else if (lane == kMaxRanks) {
    peers.state->in_call = 0;
    store_relaxed(peers.page->ranks[peers.rank].finished, count_in(stamp));
  } else if (has_peer) {
    for (int channel = 0; channel < kNumChannels; ++channel) {
      store_relaxed(peers.inboxes[lane].ready[channel], 0);
      if (peers.waits_on_page)
        store_relaxed(peers.page->inboxes[peers.rank][lane].ready[channel], 0);
    }
    store_release(peers.outboxes[lane]->acknowledged, 1);
  }
}

}  // namespace

void launch_begin(const BeginParams& params, cudaStream_t stream) {
  int64_t items = 1;
  for (int i = 0; i < params.num_shares; ++i) {
    const Matrix& source = params.shares[i].source;
    if (!repeats_one_value(source))
      items = std::max(items, source.rows * source.cols * size_of(source.type) / 16);
  }
  const unsigned blocks = std::min<int64_t>(ceil_div(items, kThreads), kMaxShareBlocks);
  launch(begin_call, "beginning a call", {blocks, kThreads}, stream, params);
}

void launch_poll(const PollParams& params, cudaStream_t stream) {
  launch(poll, "waiting for shards", {1, kMaxRanks}, stream, params);
}

void launch_finish(const FinishParams& params, cudaStream_t stream) {
  launch(finish_call, "finishing a call", {1, kThreads}, stream, params);
}

}  // namespace fp8overlap
