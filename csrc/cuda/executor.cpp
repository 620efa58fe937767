#include "cuda/executor.h"

#include <algorithm>

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#else
#define nvtxRangePushA(name) static_cast<void>(name)
#define nvtxRangePop()
#endif

#include "cuda/context.h"

namespace fp8overlap {
namespace {

struct NvtxRange {
  explicit NvtxRange(const char* name) { nvtxRangePushA(name); }
  ~NvtxRange() { nvtxRangePop(); }
};

}  // namespace

#ifndef FO_WITH_HOPPER
void steps::FusedGemm::queue(const Context&) const {
  throw std::logic_error("this build has no fused kernel");
}
#endif

Executor::Executor(const steps::Schedule& schedule, int device)
    : schedule_(schedule), device_(device), gemms_(schedule.steps.size()) {
  for (const auto& step : schedule.steps) {
    const auto* wait = steps::step_if<steps::StreamWaitFlag>(step);
    has_streamed_flags_ |= wait && wait->flags.at(0).place == steps::Place::kStreamed;
  }
}

int64_t Executor::prepare(cudaStream_t stream, const GemmPolicy& policy) {
  const std::unique_lock lock(mutex_);
  DeviceGuard guard(device_);
  const bool capturing = capture_id(stream);
  int64_t trial_bytes = 0;
  for (size_t i = 0; i < gemms_.size(); ++i) {
    if (const auto* gemm = steps::step_if<steps::Gemm>(schedule_.steps[i])) {
      gemms_[i] = std::make_unique<GemmRunner>(schedule_.name, *gemm, device_, policy, capturing);
      trial_bytes = std::max(trial_bytes, gemms_[i]->trial_bytes());
    }
  }
  return trial_bytes;
}

void Executor::tune(const Addresses& addresses, cudaStream_t stream, char* trial) {
  const std::unique_lock lock(mutex_);
  DeviceGuard guard(device_);
  for (auto& gemm : gemms_) {
    if (gemm) gemm->tune(addresses, stream, trial);
  }
}

void Executor::run(const Addresses& addresses, cudaStream_t stream, Link* link) const {
  const std::shared_lock lock(mutex_);
  DeviceGuard guard(device_);
  const NvtxRange range(schedule_.name.c_str());
  if (link) link->enter(stream);
  try {
    queue(0, gemms_.size(), addresses, stream, link);
  } catch (...) {
    if (link) link->abandon(stream);
    throw;
  }
  if (link) link->leave(stream);
}

void Executor::run_step(size_t index, const Addresses& addresses, cudaStream_t stream,
                        Link* link) const {
  const std::shared_lock lock(mutex_);
  DeviceGuard guard(device_);
  queue(index, index + 1, addresses, stream, link);
}

void Executor::run_captured(const Addresses& addresses, cudaStream_t stream, Link& link) const {
  constexpr const char* kAction = "trying a CUDA graph";
  const std::shared_lock lock(mutex_);
  DeviceGuard guard(device_);
  // The caller's stream may be the default one, which cannot be captured.
  const Owned<cudaStream_t> own_stream = new_stream();
  const cudaStream_t origin = own_stream.get();
  check(cudaStreamBeginCapture(origin, cudaStreamCaptureModeRelaxed), kAction);
  cudaGraph_t graph = nullptr;
  try {
    queue(0, gemms_.size(), addresses, origin, &link);
  } catch (...) {
    if (cudaStreamEndCapture(origin, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  check(cudaStreamEndCapture(origin, &graph), kAction);
  const Owned<cudaGraph_t> own_graph(graph, cudaGraphDestroy);
  cudaGraphExec_t replay;
  check(cudaGraphInstantiate(&replay, graph), kAction);
  const Owned<cudaGraphExec_t> own_replay(replay, cudaGraphExecDestroy);
  link.enter(stream);
  check(cudaGraphLaunch(replay, stream), kAction);
  link.leave(stream);
}

void Executor::queue(size_t first, size_t end, const Addresses& addresses, cudaStream_t stream,
                     Link* link) const {
  const bool adds_edges = !schedule_.graph_edges.empty() && capture_id(stream);
  const size_t num_edges = adds_edges ? schedule_.graph_edges.size() : 0;
  for (size_t index = first; index < end; ++index) {
    const auto queue_step = [&](const auto& box) {
      const auto& step = *box;
      const NvtxRange range(step.kName);
      const bool aside = step.stream && !link->options.one_stream;
      const Context context{aside ? link->side_stream(step.stream) : stream, link,
                            gemms_[index].get(), has_streamed_flags_};
      for (size_t i = 0; i < num_edges; ++i) {
        const steps::Edge& edge = schedule_.graph_edges[i];
        if (edge.target == index) link->event(edge.event).hold(context.stream);
      }
      Binding(addresses, context.heap_distances())(step).queue(context);
      for (size_t i = 0; i < num_edges; ++i) {
        const steps::Edge& edge = schedule_.graph_edges[i];
        if (edge.source == index) link->event(edge.event).record(context.stream);
      }
    };
    std::visit(queue_step, schedule_.steps.at(index));
  }
}

}  // namespace fp8overlap
