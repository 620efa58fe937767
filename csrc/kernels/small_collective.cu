// A small collective as one kernel. Each warp sends its share, and then adds or copies its share of
// what arrives. No warp waits for another of its rank.
//
// A warp whose patience runs out notes where it stopped, and ends. The grid's last block outlasts
// the others. It then waits alone, for as long as it takes, and finishes what was left.
//
// That block also sends the headers, and blocks start in order. So once the peers' headers are
// here, all ranks' blocks have their SMs, and the next kernel may take the others.
//
// Code that runs once is slow for want of instructions. So each block's last warp is a scout, which
// goes ahead of the others with items that are empty, and leaves the code in the SM's cache.
#include <algorithm>

#include "cuda/context.h"
#include "kernels/launch.cuh"
#include "kernels/small_warp.cuh"

namespace fp8overlap {
namespace {

// One block needs no counter, which outweighs its lower bandwidth up to this many received chunks.
constexpr int kLoneBlockChunks = 24, kLeastWarps = 8;
// A rank whose last block worked alone is late for its next call. Its peers' patience has to cover
// that, or the ranks would take turns at running out of it.
constexpr uint64_t kLeastPatienceNs = 200'000, kPatienceNsPerChunk = 200;

// What a warp does after its sends. The place where it stopped is a phase and an item; 0 for none.
enum Phase : uint32_t { kHeaders = 1, kSums, kCopies, kEnd };
constexpr int kPhaseShift = 24;

__device__ __forceinline__ uint32_t warps_a_block() { return blockDim.x / 32; }
// Those that work: all but the scouts.
__device__ __forceinline__ uint32_t num_warps() { return gridDim.x * (warps_a_block() - 1); }
__device__ __forceinline__ bool is_last_of_grid() { return blockIdx.x == gridDim.x - 1; }

// Does a warp's items of a phase, from `item` on. Returns where it stopped. A scout takes the item
// after the last, which is empty.
template <Type kType>
__device__ __forceinline__ uint32_t run_phase(const SmallParams& params, SmallWarp<kType>& worker,
                                              uint32_t phase, uint32_t item, bool& faulty,
                                              bool alone, bool scouts = false) {
  if (phase == kHeaders) {
    if (item != num_warps() - 1) return 0;
    if (!worker.check_headers(faulty, alone)) return phase << kPhaseShift | item;
    launch_dependents();
    return 0;
  }
  uint32_t end = phase == kSums ? params.num_sums() : params.num_copies();
  if (scouts && end) item = end++;
#pragma unroll 1
  for (; item < end; item += num_warps()) {
    bool done;
    if constexpr (is_fp8(kType)) {
      done = worker.copy(item);
    } else {
      done = phase == kSums ? worker.add(item) : worker.copy(item);
    }
    if (!done) return phase << kPhaseShift | item;
  }
  return 0;
}

// The last block's warps finish what any have left, phase by phase: a peer's copies may be waiting
// for any of the sums. False if the buffer has failed.
template <Type kType>
__device__ __noinline__ bool finish_alone(const SmallParams& params) {
  SmallWarp<kType> worker(params);
  LongWait wait;
  bool faulty = false;
#pragma unroll 1
  for (uint32_t phase = kHeaders; phase < kEnd; ++phase) {
#pragma unroll 1
    for (uint32_t warp = threadIdx.x / 32; warp < num_warps(); warp += warps_a_block()) {
      uint32_t stop = __ldcg(&params.peers.state->small_stops[warp]);
      if (!stop || stop >> kPhaseShift > phase) continue;
      uint32_t item = stop >> kPhaseShift == phase ? stop % (1 << kPhaseShift) : warp;
      while ((stop = run_phase(params, worker, phase, item, faulty, true))) {
        if (__any_sync(~0u, wait.gives_up(params.peers))) return false;
        item = stop % (1 << kPhaseShift);
      }
      if (__any_sync(~0u, faulty)) {
        give_up(params.peers, Cause::kMismatch);  // The other warps may wait for what never comes.
        return false;
      }
    }
  }
  return true;
}

// Fields of the word in which the blocks count themselves.
constexpr uint32_t kEnded = 1, kStopped = 1 << 10, kFaulty = 1 << 20;

// Returns the total of all blocks in the grid's last one, and otherwise 0.
__device__ __forceinline__ uint32_t count_block(const Peers& peers, bool stopped, bool faulty) {
  __shared__ uint32_t total;
  const uint32_t mine =
      kEnded + kStopped * !!__syncthreads_or(stopped) + kFaulty * !!__syncthreads_or(faulty);
  if (gridDim.x == 1) return mine;
  DeviceWord<uint32_t> others(peers.state->blocks_done);
  if (!is_last_of_grid()) {
    if (threadIdx.x == 0) others.fetch_add(mine, cuda::memory_order_release);
    return 0;
  }
  if (threadIdx.x == 0) {
    // The others end within their patience, so the page is hardly ever read.
    constexpr uint64_t kAmpleNs = 1'000'000'000;
    LongWait wait;
    uint32_t sum;
    while ((sum = mine + others.load(cuda::memory_order_acquire)) % kStopped != gridDim.x) {
      if (wait.waited_ns() < kAmpleNs || !wait.gives_up(peers)) continue;
      sum = kFaulty;
      break;
    }
    total = sum;
  }
  __syncthreads();
  return total;
}

template <Type kType>
__global__ void __launch_bounds__(32 * kMaxSmallWarpsABlock, 1)
    small_collective(const __grid_constant__ SmallParams params) {
  const uint32_t warp = __shfl_sync(~0u, threadIdx.x / 32, 0) * gridDim.x + blockIdx.x;
  const bool scouts = warp >= num_warps();
  if (!scouts) {  // A scout uses nothing that it reads, and writes nothing.
    wait_for_prerequisites();
    if (!is_last_of_grid()) launch_dependents();
  }
  const Peers& peers = params.peers;
  DeviceState& state = *peers.state;
  SmallWarp<kType> worker(params);
  if (warp == num_warps() - 1) worker.send_headers();
  const uint32_t num_sends = params.num_sends();
#pragma unroll 1
  for (uint32_t item = scouts ? num_sends : warp; item < num_sends + scouts; item += num_warps()) {
    worker.send(item);
  }
  bool faulty = false;
  uint32_t stop = 0;
#pragma unroll 1
  for (uint32_t phase = kHeaders; phase < kEnd && !stop; ++phase) {
    stop = run_phase(params, worker, phase, warp, faulty, false, scouts);
  }
  if (scouts) wait_for_prerequisites();
  if (stop && threadIdx.x % 32 == 0) state.small_stops[warp] = stop;
  const uint32_t total = count_block(peers, stop, faulty);
  if (!total) return;

  faulty = total >= kFaulty;
  const bool reports =
      params.is_call && threadIdx.x == 0 && total >= kStopped && worker.has_shown();
  if (reports) worker.show_progress(false);
  if (total % kFaulty >= kStopped) {
    faulty = faulty || __syncthreads_or(!finish_alone<kType>(params));
    for (int i = threadIdx.x; i < num_warps(); i += blockDim.x) state.small_stops[i] = 0;
  }
  if (reports && !faulty) worker.show_progress(true);
  if (threadIdx.x == 0) {
    state.blocks_done = 0;
    state.small_counts = worker.counts_afterwards();
    if (faulty) {
      give_up(peers, Cause::kMismatch);  // An earlier cause stands.
    } else if (params.is_call) {
      state.in_call = 0;
      state.count = worker.call_count();
    }
  }
  if (faulty) poison(params.poisoned);
}

VectorRows rows_of(const Matrix& matrix) {
  const int64_t gap = matrix.rows > 1 ? matrix.leading_bytes() - matrix.line_bytes() : 0;
  if (matrix.column_major() || (matrix.line_bytes() | gap) % 16 ||
      (reinterpret_cast<uintptr_t>(matrix.data) % 16 && !matrix.empty())) {
    throw std::logic_error("a small collective needs rows of whole 16-byte vectors");
  }
  return {matrix.data, gap, Divisor::of(matrix.line_bytes() / 16)};
}

// Sets each rank's part, and the length of the longest message.
void divide(const steps::SmallCollective& step, SmallParams& params) {
  const uint32_t world = params.peers.world, per_row = params.out.per_row.value;
  const uint32_t all = step.out.data.rows * per_row;
  const uint32_t share = ceil_div(ceil_div(all, kChunkVectors), world) * kChunkVectors;
  uint32_t start = 0, most = 0;
  for (uint32_t rank = 0; rank < world; ++rank) {
    uint32_t count = all;
    if (params.pattern == steps::Pattern::kTwoShot) {
      count = std::min(share, all - start);
    } else if (params.pattern != steps::Pattern::kOneShot) {
      count = step.rows.at(rank) * per_row;
    }
    params.parts[rank] = {start, count};
    if (params.pattern != steps::Pattern::kOneShot) start += count;
    most = std::max(most, count);
  }
  params.data_chunks = ceil_div(most, kChunkVectors);
  params.scale_chunks = ceil_div(most / per_row * params.scales_per_row, kChunkVectors);
  params.slot_bytes = Mailbox::kHalfBytes / (world - 1) / kChunkBytes * kChunkBytes;
  if (params.data_chunks * kChunkBytes + params.scale_chunks * kPacketRowBytes >
          params.slot_bytes ||
      std::max(start, all) > Divisor::kLimit) {
    throw std::logic_error("a small collective is too large for the mailbox");
  }
}

}  // namespace

void steps::SmallCollective::queue(const Context& context) const {
  SmallParams params{rows_of(source.data), rows_of(out.data), bias.data, context.mailbox()};
  params.signature = context.signature();
  params.identity = context.identity();
  params.pattern = Pattern(pattern);
  params.is_call = is_call;
  params.peers = context.peers();
  std::copy_n(context.heap_distances(), kMaxRanks, params.heap_distances);
  params.source_scales = source.scales;
  params.out_scales = out.scales;
  if (out.scales.scaling != Scaling::kNone) {
    params.scales_per_row = out.scales.blockwise() ? ceil_div(out.data.cols, kBlock) : 1;
  }
  params.poisoned = out.data;
  params.num_peers = Divisor::of(params.peers.world - 1);
  divide(*this, params);

  const int64_t received = (params.data_chunks + params.scale_chunks) * (params.peers.world - 1);
  params.patience_ns = kLeastPatienceNs + received * kPatienceNsPerChunk;
  // A warp for each item if there is room, and one for the headers.
  const int64_t warps = 1 + std::max({params.num_sends(), params.num_sums(), params.num_copies()});
  // More blocks than this only get in the way of a late rank's stores.
  const int64_t most = std::min(current_device_info().num_sms, kMaxSmallBlocks) * 3 / 4;
  const int64_t blocks =
      received < kLoneBlockChunks ? 1 : std::min(ceil_div(warps, kLeastWarps), most);
  const int threads = 32 * std::min<int64_t>(ceil_div(warps, blocks) + 1, kMaxSmallWarpsABlock);
  const Type type = out.data.type;
  const auto kernel = params.pattern == Pattern::kGather ? small_collective<Type::kE4M3>
                      : type == Type::kBF16              ? small_collective<Type::kBF16>
                      : type == Type::kFP16              ? small_collective<Type::kFP16>
                                                         : small_collective<Type::kFP32>;
  launch(kernel, "running a small collective", {dim3(blocks), threads}, context.stream, params);
}

}  // namespace fp8overlap
