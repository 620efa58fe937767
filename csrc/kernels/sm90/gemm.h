// This library's own GEMMs for Hopper, as a Gemm step sees them. Both take every FP8 scaling and
// any number of tokens.
#pragma once

#include <cuda_runtime_api.h>

#include "host/steps.h"
#include "host/tiles.h"

namespace fp8overlap::sm90 {

// The tokens, the weight's rows and the parts of K that split_k.cu can give a block.
constexpr int kSplitTileTokens[] = {16, 32, 64, 128};
constexpr int kSplitTileRows[] = {64, 128};
constexpr int kMaxSplits = 8;

void launch_persistent(const steps::Gemm& step, const TileShape& shape, cudaStream_t stream);
void launch_split_k(const steps::Gemm& step, int tile_tokens, int tile_n, int splits,
                    cudaStream_t stream);

}  // namespace fp8overlap::sm90
