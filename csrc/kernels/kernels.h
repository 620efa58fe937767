// The kernels' launchers. Each takes a step of _schedule/steps.py with its addresses resolved.
#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "host/matrix.h"
#include "kernels/peers.h"

namespace fp8overlap {

constexpr int kMaxShares = 4;
constexpr int kMaxOutputs = 20;

struct BeginParams {
  struct Share {
    Matrix source;
    Matrix target;  // On this rank.
    bool for_all_ranks;
  };
  Peers peers;
  Share shares[kMaxShares];
  int64_t heap_distances[kMaxRanks];  // From this rank's heap to each peer's, in bytes.
  uint64_t signature;
  int num_shares;
  bool announce;
};
void launch_begin(const BeginParams& params, cudaStream_t stream);

struct PollParams {
  Peers peers;
  const uint32_t* flags[kMaxRanks];  // Null where there is none.
};
void launch_poll(const PollParams& params, cudaStream_t stream);

struct FinishParams {
  Peers peers;
  Matrix outputs[kMaxOutputs];
  int num_outputs;
};
void launch_finish(const FinishParams& params, cudaStream_t stream);

struct ReduceParams {
  struct Part {
    const char* data;
    const float* scales;  // For E4M3 parts: 1x128, by column.
    const uint32_t* flag;
    int64_t row_bytes;
    int32_t scale_stride;
    Type type;
  };
  Peers peers;
  Part parts[kMaxRanks];
  int num_parts = 0;
  int num_kept = 0;  // Set by the launcher.
  const char* bias = nullptr;
  Matrix out;

  void add(const Operand& part, const uint32_t* flag = nullptr) {
    parts[num_parts++] = {part.data.data,
                          part.scales.data,
                          flag,
                          part.data.leading_bytes(),
                          static_cast<int32_t>(part.scales.col_stride),
                          part.data.type};
  }
};
void launch_reduce(ReduceParams params, int spare_sms, cudaStream_t stream);

struct AmaxParams {
  Operand source;
  Matrix partials, by_row, by_col, history, reset;
};
void launch_amax(const AmaxParams& params, cudaStream_t stream);

struct CastParams {
  struct Target {
    Operand operand;
    Matrix bounds;
    bool wanted;
    bool given;
  };
  Operand source;
  Target targets[2];  // Straight, then transposed.
  float* observed;
  float headroom;
  bool power_of_two;
  int64_t tile_cols;  // Set by the launcher.
};
void launch_cast(CastParams params, cudaStream_t stream);

struct HistoryParams {
  Matrix history;
  const float* observed[3];
};
void launch_remember(const HistoryParams& params, cudaStream_t stream);

// Copies up to two operands' scales into dense grids. A grid of more rows than the source has
// repeats its scales; columns from `num_blocks` on are zero.
struct RestageParams {
  struct Job {
    Scales source;
    Matrix grid;
    int64_t num_blocks;
  };
  Job jobs[2];
  int num_jobs = 0;
};
void launch_restage(const RestageParams& params, cudaStream_t stream);

// An FP8 GEMM for any scaling and any GPU, for what cuBLASLt does not offer.
struct PortableGemmParams {
  Operand x, weight;
  const char* bias;
  Matrix out;
  int64_t first_row;
  bool accumulate;
};
void launch_portable_gemm(const PortableGemmParams& params, cudaStream_t stream);

struct FusedProblem {
  struct Product {
    Operand weight;
    const char* bias;
    Matrix out;
  };
  Peers peers;
  Operand x, own, wire;
  std::vector<Product> products;
  std::vector<int> order, bands;
  std::vector<const uint32_t*> waits;  // By position in `order`; null where there is none.
  std::vector<uint32_t*> signals;
  int64_t shard_rows, segment_rows, wire_stride;
  int width, spare_sms;
  bool fast_accum;
};
void launch_fused(const FusedProblem& problem, cudaStream_t stream);

}  // namespace fp8overlap
