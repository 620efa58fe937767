// The steps that do nothing but the protocol: Begin, Share and Finish.
#include <algorithm>

#include "cuda/context.h"
#include "kernels/launch.cuh"
#include "kernels/protocol.cuh"

namespace fp8overlap {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxStoreBlocks = 64;
constexpr int kMaxBeginRounds = 2;  // Of one block, in place of as many blocks.

struct StoreParams {
  Peers peers;
  steps::Store stores[kMaxStores];
  int64_t heap_distances[kMaxRanks];
  uint64_t signature;
  uint32_t identity;
  int num_stores;
  int announced_channel;  // Negative for none.
};

FO_ANYWHERE bool is_dense_in_vectors(const Matrix& matrix) {
  return matrix.col_stride == 1 && matrix.row_stride == matrix.cols &&
         (matrix.rows * matrix.line_bytes() | reinterpret_cast<uintptr_t>(matrix.data)) % 16 == 0;
}

FO_ANYWHERE bool repeats_one_value(const Matrix& matrix) {
  return matrix.cols == 1 && matrix.row_stride == 0;
}

// The matrices are either dense, or FP32 with any strides.
__device__ void copy_store(const StoreParams& params, const Matrix& source, const Matrix& target) {
  const auto store = [&](auto* local, auto value) {
    if (target.rank != kEveryRank) *local = value;
    for (int peer = 0; target.rank == kEveryRank && peer < params.peers.world; ++peer) {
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

__device__ void copy_stores(const StoreParams& params) {
  for (int i = 0; i < params.num_stores; ++i) {
    copy_store(params, params.stores[i].source, params.stores[i].target);
  }
}

__global__ void __launch_bounds__(kThreads) begin(const __grid_constant__ StoreParams params) {
  wait_for_prerequisites();
  const Peers& peers = params.peers;
  const bool announces = params.announced_channel >= 0;
  const Entry entry = enter_call(peers, params.signature, params.identity);
  launch_dependents();
  if (entry.healthy) copy_stores(params);
  if (announces) __syncthreads();
  if (open_call(peers, entry) && announces) announce(peers, params.announced_channel);
}

__global__ void __launch_bounds__(kThreads) share(const __grid_constant__ StoreParams params) {
  wait_for_prerequisites();
  launch_dependents();
  copy_stores(params);
  if (params.announced_channel >= 0 && is_last_block(*params.peers.state)) {
    announce(params.peers, params.announced_channel);
  }
}

StoreParams params_for(const steps::Share& step, const Context& context) {
  StoreParams params{context.peers()};
  params.num_stores = copy_list(step.stores, params.stores);
  std::copy_n(context.heap_distances(), kMaxRanks, params.heap_distances);
  params.signature = context.signature();
  params.identity = context.identity();
  params.announced_channel = step.announce ? step.announce.channel : -1;
  return params;
}

unsigned blocks_for(const std::vector<steps::Store>& stores) {
  int64_t vectors = 1;
  for (const auto& [source, target] : stores) {
    if (repeats_one_value(source)) continue;
    vectors = std::max(vectors, source.rows * source.cols * size_of(source.type) / 16);
  }
  return std::min<int64_t>(ceil_div(vectors, kThreads), kMaxStoreBlocks);
}

struct FinishParams {
  Peers peers;
  Matrix outputs[kMaxOutputs];
  int num_outputs;
  int num_channels;
};

__global__ void __launch_bounds__(kThreads) finish(const __grid_constant__ FinishParams params) {
  wait_for_prerequisites();
  launch_dependents();
  if (close_call(params.peers, params.num_channels)) return;
  for (int i = 0; i < params.num_outputs; ++i) poison(params.outputs[i]);
}

}  // namespace

void steps::Begin::queue(const Context& context) const {
  if (context.yields()) {
    const Peers peers = context.peers();
    std::vector<const uint32_t*> acknowledgements;
    for (int peer = 0; peer < peers.world; ++peer) {
      if (peer != peers.rank) acknowledgements.push_back(&peers.inboxes[peer].acknowledged);
    }
    context.yield_until(acknowledgements);
  }
  // It waits, so it has one block. Stores that need more get a kernel of their own.
  const bool stores_itself = blocks_for(stores) <= kMaxBeginRounds;
  const Share own = stores_itself ? Share{stream, stores, announce} : Share{};
  launch(begin, "beginning a call", {1, kThreads}, context.stream, params_for(own, context));
  if (!stores_itself) Share{stream, stores, announce}.queue(context);
}

void steps::Share::queue(const Context& context) const {
  launch(share, "sharing small data", {blocks_for(stores), kThreads}, context.stream,
         params_for(*this, context));
}

void steps::Finish::queue(const Context& context) const {
  FinishParams params{context.peers()};
  params.num_outputs = copy_list(outputs, params.outputs);
  params.num_channels = num_channels;
  launch(finish, "finishing a call", {1, kThreads}, context.stream, params);
}

}  // namespace fp8overlap
