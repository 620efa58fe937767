#include "kernels/sm90/persistent.cuh"

namespace fp8overlap::sm90 {

template void launch_mode<Mode::kBlockRows>(const ShardTable&, const TileShape&, cudaStream_t);

}  // namespace fp8overlap::sm90
