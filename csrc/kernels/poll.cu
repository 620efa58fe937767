// KernelWaitFlag: one warp, which fits on an SM beside a GEMM's block.
#include "cuda/context.h"
#include "kernels/flags.cuh"
#include "kernels/launch.cuh"

namespace fp8overlap {
namespace {

struct PollParams {
  Peers peers;
  bool are_local;
  const uint32_t* flags[kMaxRanks];  // Null where there is none.
};

// It may poll for peers before its predecessor has ended: no kernel after a Begin starts while the
// previous call's flags are up. If these are, the next kernel is ready when the predecessor ends.
__global__ void __launch_bounds__(kMaxRanks) poll(const __grid_constant__ PollParams params) {
  if (params.are_local) wait_for_prerequisites();  // Begin itself lowers those.
  if (const uint32_t* flag = params.flags[threadIdx.x]) wait_for(params.peers, *flag);
  __syncthreads();
  launch_dependents();
  wait_for_prerequisites();
}

}  // namespace

void steps::KernelWaitFlag::queue(const Context& context) const {
  const std::vector<const uint32_t*> words = context.addresses_of(flags);
  PollParams params{context.peers(), flags.at(0).place == Place::kLocal};
  copy_list(words, params.flags);
  if (context.yields()) context.yield_until(words);
  launch(poll, "waiting for shards", {1, kMaxRanks}, context.stream, params);
}

}  // namespace fp8overlap
