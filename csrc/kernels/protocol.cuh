// The two ends of a call, as device functions that any kernel can run. All threads of a block call
// each of them; a block has at least two warps. Lane p of the first warp deals with peer p.
//
//   one block:        enter_call, any stores to the peers, open_call, and perhaps announce
//   ...               the call's copies, signals and waits
//   one block:        close_call, and poison if that fails
#pragma once

#include "kernels/flags.cuh"

namespace fp8overlap {

__device__ inline bool lane_has_peer(const Peers& peers) {
  return threadIdx.x < peers.world && threadIdx.x != peers.rank;
}

// This thread's share of the failure words.
__device__ inline uint32_t read_failure(const Peers& peers) {
  const int lane = threadIdx.x;
  const bool reads_page = lane == kMaxRanks && peers.waits_on_page;
  const uint32_t& word = reads_page ? peers.page->failed : peers.inboxes[lane].failed;
  return reads_page || lane < peers.world ? load_relaxed(word) : 0;
}

struct Entry {
  uint64_t stamp;
  uint32_t identity;
  // Whether the peers' heaps may be written.
  bool healthy;
  // Whether the buffer's previous call has yet to close.
  bool overlaps;
};

// Waits until every peer has acknowledged the previous call.
__device__ inline Entry enter_call(const Peers& peers, uint64_t signature, uint32_t identity) {
  // The three reads are in flight together.
  const uint32_t count = __ldcg(&peers.state->count), in_call = __ldcg(&peers.state->in_call);
  const uint32_t failure = read_failure(peers);
  const bool late =
      lane_has_peer(peers) && !wait_for(peers, peers.inboxes[threadIdx.x].acknowledged);
  bool failed = __syncthreads_or(late | failure);
  // Acknowledgements in the page may have come from the watchdog.
  if (peers.inboxes == peers.page->inboxes[peers.rank])
    failed |= __syncthreads_or(read_failure(peers));
  return {make_stamp(count + 1, signature), identity, !failed, in_call != 0};
}

// True in one block, once the stores of all blocks are visible to every rank.
__device__ inline bool is_last_block(DeviceState& state) {
  __threadfence_system();
  __syncthreads();
  const bool last =
      threadIdx.x == 0 && atomicInc(&state.blocks_done, gridDim.x - 1) == gridDim.x - 1;
  if (last) __threadfence_system();
  return __syncthreads_or(last);
}

// Takes the acknowledgements, and shows the call's stamp to the peers. False if the call failed.
__device__ inline bool open_call(const Peers& peers, const Entry& entry) {
  DeviceState& state = *peers.state;
  const int lane = threadIdx.x;
  for (int i = lane; i < kNumChannels * kMaxRanks; i += blockDim.x) {
    state.local_flags[i / kMaxRanks][i % kMaxRanks] = 0;
  }
  if (lane < kNumChannels) state.unfinished[lane] = 0;
  if (!entry.healthy || entry.overlaps) {
    if (lane == 0) give_up(peers, Cause::kOverlap);  // An earlier cause stands.
    return false;
  }
  if (lane == peers.rank) {
    store_relaxed(peers.page->ranks[lane].begun, entry.stamp);
    store_relaxed(peers.page->ranks[lane].identity, entry.identity);
    state.stamp = entry.stamp;
    state.identity = entry.identity;
    state.count = count_in(entry.stamp);
    state.in_call = 1;
  } else if (lane_has_peer(peers)) {
    store_relaxed(peers.inboxes[lane].acknowledged, 0);
    store_relaxed(peers.outboxes[lane]->stamp, entry.stamp);
    store_relaxed(peers.outboxes[lane]->identity, entry.identity);
  }
  return true;
}

// Raises this rank's polled flag of a channel on every peer.
__device__ inline void announce(const Peers& peers, int channel) {
  if (lane_has_peer(peers)) store_release(peers.outboxes[threadIdx.x]->ready[channel], 1);
}

// Compares the stamps, lowers the flags and acknowledges. False if the call failed.
__device__ inline bool close_call(const Peers& peers, int num_channels) {
  const int lane = threadIdx.x;
  // All reads are in flight together.
  const uint64_t stamp = __ldcg(&peers.state->stamp);
  const uint32_t identity = __ldcg(&peers.state->identity), failure = read_failure(peers);
  bool disagrees = false;
  if (lane_has_peer(peers)) {
    const uint64_t their_stamp = load_relaxed(peers.inboxes[lane].stamp);
    const uint32_t their_identity = load_relaxed(peers.inboxes[lane].identity);
    disagrees = (their_stamp != stamp) | are_other_layers(identity, their_identity);
  }
  if (__syncthreads_or(failure | disagrees)) {
    if (lane == 0) give_up(peers, Cause::kMismatch);  // An earlier cause stands.
    return false;
  }
  if (lane == kMaxRanks) {
    peers.state->in_call = 0;
    store_relaxed(peers.page->ranks[peers.rank].finished, count_in(stamp));
  } else if (lane_has_peer(peers)) {
    for (int channel = 0; channel < num_channels; ++channel) {
      store_relaxed(peers.inboxes[lane].ready[channel], 0);
      if (peers.waits_on_page)
        store_relaxed(peers.page->inboxes[peers.rank][lane].ready[channel], 0);
    }
    store_release(peers.outboxes[lane]->acknowledged, 1);
  }
  return true;
}

// Fills a matrix with NaN, which in every type is all bits set.
__device__ inline void poison(const Matrix& out) {
  const int size = size_of(out.type);
  for (int64_t row = threadIdx.x / 32; row < out.rows; row += blockDim.x / 32) {
    for (int64_t col = threadIdx.x % 32; col < out.cols; col += 32) {
      for (int byte = 0; byte < size; ++byte) out.at<uint8_t>(row, col)[byte] = 0xff;
    }
  }
}

}  // namespace fp8overlap
