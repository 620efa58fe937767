// Copies matrices between layouts: it pads, cuts, reorders segments, converts and accumulates.
#include <algorithm>

#include "cuda/context.h"
#include "kernels/launch.cuh"
#include "kernels/numbers.cuh"

namespace fp8overlap {
namespace {

constexpr int kThreads = 256;
constexpr int kBatch = 4;  // Loads that a thread has in flight.
constexpr int kBlocksPerSm = 16;
constexpr int kMaxMoves = 8;

struct RepackParams {
  steps::Move moves[kMaxMoves];  // By blockIdx.y.
  bool accumulate;
};

FO_ANYWHERE int64_t rows_of(const steps::Segments& segments) {
  return segments.first.rows * segments.repeats;
}

FO_ANYWHERE bool lies_in_vectors(const Matrix& matrix) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(matrix.data);
  return matrix.col_stride == 1 &&
         (address | matrix.leading_bytes() | matrix.line_bytes()) % 16 == 0;
}

FO_ANYWHERE bool copies_bits(const steps::Move& move, bool accumulate) {
  return move.source.first.type == move.target.first.type && !accumulate;
}

// How many elements a thread moves at once.
FO_ANYWHERE int unit_of(const steps::Move& move, bool accumulate) {
  const Matrix &source = move.source.first, &target = move.target.first;
  const bool vectors =
      copies_bits(move, accumulate) && lies_in_vectors(source) && lies_in_vectors(target);
  return vectors ? 16 / size_of(target.type) : 1;
}

__device__ __forceinline__ char* element(const steps::Segments& segments, int64_t row,
                                         int64_t col) {
  if (segments.repeats > 1) {
    // The rows of interleaved shards fit 32 bits, whose division is far cheaper.
    const uint32_t segment =
        static_cast<uint32_t>(row) / static_cast<uint32_t>(segments.first.rows);
    row += segment * (segments.period - segments.first.rows);
  }
  return segments.first.at<char>(row, col);
}

// Stores every `unit` elements of the target: what `load` gives, or zero outside the source.
template <typename Value, typename Load, typename Store>
__device__ __forceinline__ void walk(const steps::Move& move, int unit, Load load, Store store) {
  const int64_t rows = rows_of(move.target), cols = move.target.first.cols;
  const int64_t source_rows = rows_of(move.source), source_cols = move.source.first.cols;
  const int64_t first = int64_t{blockIdx.x * kThreads + threadIdx.x} * unit;
  const int64_t step = int64_t{gridDim.x * kThreads} * unit;
  const int64_t row_step = step / cols, col_step = step % cols;
  for (int64_t row = first / cols, col = first % cols; row < rows;) {
    Value values[kBatch] = {};
    char* targets[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      targets[i] = row < rows ? element(move.target, row, col) : nullptr;
      if (row < min(rows, source_rows) && col < source_cols) {
        values[i] = load(element(move.source, row, col));
      }
      row += row_step, col += col_step;
      if (col >= cols) ++row, col -= cols;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (targets[i]) store(targets[i], values[i]);
    }
  }
}

// Loads go past L1, which knows nothing of what peers write.
template <typename Bits>
__device__ __forceinline__ void copy_bits(const steps::Move& move, int unit) {
  walk<Bits>(
      move, unit, [](const char* at) { return __ldcg(reinterpret_cast<const Bits*>(at)); },
      [](char* at, Bits bits) { *reinterpret_cast<Bits*>(at) = bits; });
}

__device__ __forceinline__ float load_value(const char* at, Type type) {
  if (type == Type::kFP32) return __ldcg(reinterpret_cast<const float*>(at));
  if (is_fp8(type)) {
    const uint32_t bits = __ldcg(reinterpret_cast<const uint8_t*>(at));
    return (type == Type::kE4M3 ? unpack_pair<Type::kE4M3>(bits) : unpack_pair<Type::kE5M2>(bits))
        .x;
  }
  const uint32_t bits = __ldcg(reinterpret_cast<const uint16_t*>(at));
  return (type == Type::kBF16 ? unpack_pair<Type::kBF16>(bits) : unpack_pair<Type::kFP16>(bits)).x;
}

__device__ __forceinline__ void convert(const steps::Move& move, bool accumulate) {
  const Type from = move.source.first.type, to = move.target.first.type;
  walk<float>(
      move, 1, [from](const char* at) { return load_value(at, from); },
      [to, accumulate](char* at, float value) {
        if (accumulate) value += load_value(at, to);
        if (to == Type::kFP32) {
          *reinterpret_cast<float*>(at) = value;
        } else {
          *reinterpret_cast<uint16_t*>(at) = to == Type::kBF16 ? pack_pair<Type::kBF16>(value, 0)
                                                               : pack_pair<Type::kFP16>(value, 0);
        }
      });
}

__global__ void __launch_bounds__(kThreads) repack(const __grid_constant__ RepackParams params) {
  wait_for_prerequisites();
  launch_dependents();
  const steps::Move& move = params.moves[blockIdx.y];
  const int unit = unit_of(move, params.accumulate), size = size_of(move.target.first.type);
  if (!copies_bits(move, params.accumulate)) {
    convert(move, params.accumulate);
  } else if (unit > 1) {
    copy_bits<uint4>(move, unit);
  } else if (size == 4) {
    copy_bits<uint32_t>(move, 1);
  } else if (size == 2) {
    copy_bits<uint16_t>(move, 1);
  } else {
    copy_bits<uint8_t>(move, 1);
  }
}

}  // namespace

void steps::Repack::queue(const Context& context) const {
  const auto any = [](const Move&, const Move&) { return true; };
  in_batches<kMaxMoves>(moves, any, [&](const Move* batch, unsigned count) {
    RepackParams params{{}, accumulate};
    int64_t units = 1;
    for (unsigned i = 0; i < count; ++i) {
      const Segments& target = (params.moves[i] = batch[i]).target;
      units = std::max(units, rows_of(target) * target.first.cols / unit_of(batch[i], accumulate));
    }
    const int64_t most = ceil_div(kBlocksPerSm * current_device_info().num_sms, count);
    const dim3 blocks(std::min(ceil_div(units, kThreads * kBatch), most), count);
    launch(repack, "copying a matrix", {blocks, kThreads}, context.stream, params);
  });
}

}  // namespace fp8overlap
