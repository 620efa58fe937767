#include "cuda/variants.h"

#include <algorithm>

#include "cuda/clusters.h"
#include "cuda/runtime.h"
#include "host/text.h"
#include "kernels/sm90/gemm.h"

namespace fp8overlap {
namespace {

using namespace sm90;

// The constants are fitted to an H100. A weight up to this size is taken to come from L2.
constexpr double kCachedBytes = 36e6, kCachedBytesPerUs = 3.4e6, kMemoryBytesPerUs = 2.9e6;

struct Shape {
  int64_t tokens, n, k_steps, num_sms;

  double read_us() const {
    const bool is_cached = n * k_steps * kBlock <= kCachedBytes;
    return (tokens + n) * k_steps * kBlock / (is_cached ? kCachedBytesPerUs : kMemoryBytesPerUs);
  }
};

Mode mode_of(const steps::Gemm& step) {
  return sm90::mode_of(step.product.weight.scales.scaling, step.fast_accum);
}

double persistent_us(const Shape& shape, const TileShape& tile) {
  const int64_t tiles = ceil_div(shape.tokens, 2 * kBlock) * ceil_div(shape.n, tile.n);
  const int64_t clusters = shape.num_sms / 2;
  const double waves = num_halved(tile.n, tiles, clusters) ? tiles / clusters + kHalfWave
                                                           : ceil_div(tiles, clusters);
  return 3 + std::max(shape.read_us(), waves * (shape.k_steps * tile.step_us + tile.end_us));
}

double split_k_us(const Shape& shape, const steps::Variant& variant) {
  const auto [id, tile_tokens, n, splits] = variant;
  const int64_t blocks = ceil_div(shape.tokens, tile_tokens) * ceil_div(shape.n, n) * splits;
  const int64_t tokens = std::min<int64_t>(tile_tokens, shape.tokens);
  const double step_us = (tokens + n) * 1.3e-3 + tile_tokens * n * 7e-6;  // Loads, and products.
  const double block_us = ceil_div(shape.k_steps, splits) * step_us + tokens * n * 3e-4;
  // Large clusters leave some SMs of each group unused.
  const int64_t num_sms = splits > 2 ? shape.num_sms * 10 / 11 : shape.num_sms;
  return 1 + (splits > 1 ? 1.3 : 0) +
         std::max(shape.read_us(), ceil_div(blocks, num_sms) * block_us);
}

}  // namespace

std::vector<Estimate> variants_for(const steps::Gemm& step) {
  const Matrix& out = step.product.out;
  const Shape shape{out.rows, out.cols, ceil_div(step.x.data.cols, kBlock),
                    current_device_info().num_sms};
  std::vector<Estimate> all;
  for (const TileShape& tile : kTileShapes) {
    if (tile.mode != mode_of(step)) continue;
    all.push_back({{kPersistentId, kBlock, tile.n, 1}, persistent_us(shape, tile)});
  }
  const int most_splits = std::min<int64_t>({kMaxSplits, shape.k_steps, largest_cluster()});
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
  launch_persistent(step, tile_shape(mode_of(step), n), stream);
}
#else
void launch_variant(const steps::Variant&, const steps::Gemm&, cudaStream_t) {
  throw std::logic_error("this build has no Hopper kernels");
}
#endif

}  // namespace fp8overlap
