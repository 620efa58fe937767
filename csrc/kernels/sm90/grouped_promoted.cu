#include "kernels/sm90/persistent.cuh"

namespace fp8overlap::sm90 {

template void launch_groups<Mode::kPromoted, false>(const GroupTable&, int, cudaStream_t);
template void launch_groups<Mode::kBlock, false>(const GroupTable&, int, cudaStream_t);

}  // namespace fp8overlap::sm90
