#include "cuda/variants.h"

#include <algorithm>

#include "cuda/clusters.h"
#include "cuda/runtime.h"
#include "host/text.h"
#include "kernels/sm90/gemm.h"

namespace fp8overlap {
namespace {

using namespace sm90;

constexpr double kMemoryBytesPerUs = 2.8e6;

struct Shape {
  int64_t tokens, n, k_steps, num_sms;

  double read_us() const { return (tokens + n) * k_steps * kBlock / kMemoryBytesPerUs; }
};

Mode mode_of(const steps::Gemm& step) {
  return sm90::mode_of(step.product.weight.scales.scaling, step.fast_accum);
}

double persistent_us(const Shape& shape, const TileShape& tile) {
  const int64_t tiles = ceil_div(shape.tokens, 2 * kBlock) * ceil_div(shape.n, tile.n);
  const int64_t waves = ceil_div(tiles, shape.num_sms / 2);  // It runs on pairs of SMs.
  return 2.5 + std::max(shape.read_us(), waves * (shape.k_steps * tile.step_us + tile.end_us) * 1.);
}

double split_k_us(const Shape& shape, const steps::Variant& variant) {
  const auto [id, tokens, n, splits] = variant;
  const int64_t blocks = ceil_div(shape.tokens, tokens) * ceil_div(shape.n, n) * splits;
  const double block_us = ceil_div(shape.k_steps, splits) * (tokens + n) * 0.0017 + 0.5;
  return 2 + 0.05 * splits + std::max(shape.read_us(), ceil_div(blocks, shape.num_sms) * block_us);
}

}  // namespace

std::vector<Estimate> variants_for(const steps::Gemm& step, int device) {
  const Matrix& out = step.product.out;
  const Shape shape{out.rows, out.cols, ceil_div(step.x.data.cols, kBlock),
                    current_device_info().num_sms};
  std::vector<Estimate> all;
  for (const TileShape& tile : kTileShapes) {
    if (tile.mode != mode_of(step)) continue;
    all.push_back(
        {{kPersistentId, kBlock, tile.n, int(&tile - kTileShapes)}, persistent_us(shape, tile)});
  }
  const int most_splits = std::min<int64_t>({kMaxSplits, shape.k_steps, largest_cluster(device)});
  for (int tokens : kSplitTileTokens) {
    for (int n : kSplitTileRows) {
      for (int splits = 1; splits <= most_splits; ++splits) {
        const steps::Variant variant{kSplitKId, tokens, n, splits};
        all.push_back({variant, split_k_us(shape, variant)});
      }
    }
    if (tokens >= shape.tokens) break;
  }
  std::stable_sort(all.begin(), all.end(), [](auto& a, auto& b) { return a.us < b.us; });
  return all;
}

std::string describe(const steps::Variant& variant) {
  const auto [id, tokens, n, splits] = variant;
  return id == kPersistentId
             ? text("id ", id, " (persistent) tile ", tokens, "x", n)
             : text("id ", id, " (split-K) tile ", tokens, "x", n, " splits ", splits);
}

#ifdef FO_WITH_HOPPER
void launch_variant(const steps::Variant& variant, const steps::Gemm& step, cudaStream_t stream) {
  const auto [id, tokens, n, splits] = variant;
  if (id == kSplitKId) return launch_split_k(step, tokens, n, splits, stream);
  launch_persistent(step, kTileShapes[splits], stream);
}
#else
void launch_variant(const steps::Variant&, const steps::Gemm&, cudaStream_t) {
  throw std::logic_error("this build has no Hopper kernels");
}
#endif

}  // namespace fp8overlap
