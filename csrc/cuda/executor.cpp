#include "cuda/executor.h"

#include <algorithm>
#include <atomic>

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#else
#define nvtxRangePushA(name) static_cast<void>(name)
#define nvtxRangePop()
#endif

#include "cuda/context.h"
#include "cuda/driver.h"

namespace fp8overlap {
namespace {

constexpr const char* kRecording = "recording a CUDA graph";
// Fewer steps are queued as quickly as a graph is launched.
constexpr size_t kLeastReplayedSteps = 3;

std::atomic<uint64_t> last_version;

// A number that no other allocation of this process has, even at the same address. A graph's copies
// refer to allocations, and torch may free one and get its address again.
uint64_t allocation_at(uintptr_t address) {
  unsigned long long id = 0;
  void* target = &id;
  CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_BUFFER_ID;
  if (address) driver().cuPointerGetAttributes(1, &attribute, &target, address);
  return id;
}

struct NvtxRange {
  explicit NvtxRange(const char* name) { nvtxRangePushA(name); }
  ~NvtxRange() { nvtxRangePop(); }
};

}  // namespace

#ifndef FO_WITH_HOPPER
void steps::FusedGemm::queue(const Context&) const {
  throw std::logic_error("this build has no fused kernel");
}
void steps::SplitGemm::queue(const Context&) const {
  throw std::logic_error("this build has no split-K kernel");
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
  version_ = ++last_version;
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
  version_ = ++last_version;
  for (auto& gemm : gemms_) {
    if (gemm) gemm->tune(addresses, stream, trial);
  }
}

void Executor::set_cut(steps::Schedule cut) {
  const std::unique_lock lock(mutex_);
  uncut_index_.assign(cut.steps.size(), 0);
  for (size_t index = 0, uncut = 0; index < cut.steps.size(); ++index) {
    if (!steps::step_if<steps::Gemm>(cut.steps[index])) continue;
    while (!steps::step_if<steps::Gemm>(schedule_.steps.at(uncut))) ++uncut;
    uncut_index_[index] = uncut++;
  }
  cut_ = std::move(cut);
}

bool Executor::run(const Addresses& addresses, cudaStream_t stream, Link* link,
                   bool may_replay) const {
  const std::shared_lock lock(mutex_);
  DeviceGuard guard(device_);
  const NvtxRange range(schedule_.name.c_str());
  // The safe mode is for machines on which graphs, among other things, failed the link test.
  may_replay &= gemms_.size() >= kLeastReplayedSteps && !(link && link->options.one_stream);
  replays::Found found;
  const bool capturing = (may_replay || link) && capture_id(stream);
  if (may_replay && !capturing) found = replays::find(key_of(addresses, link), gemms_.size());
  if (link) link->enter(stream);
  try {
    if (found.graph) {
      check(cudaGraphLaunch(found.graph.get(), stream), "replaying a call");
    } else {
      queue_all(addresses, stream, link, capturing);
    }
  } catch (...) {
    if (link) link->abandon(stream);
    throw;
  }
  if (link) link->leave(stream);
  return found.wants_graph;
}

void Executor::run_step(size_t index, const Addresses& addresses, cudaStream_t stream,
                        Link* link) const {
  const std::shared_lock lock(mutex_);
  DeviceGuard guard(device_);
  queue(schedule_, index, addresses, stream, link, link && capture_id(stream));
}

void Executor::run_captured(const Addresses& addresses, cudaStream_t stream, Link& link) const {
  const std::shared_lock lock(mutex_);
  DeviceGuard guard(device_);
  const replays::Graph graph = instantiate(capture(addresses, &link).get());
  link.enter(stream);
  check(cudaGraphLaunch(graph.get(), stream), "trying a CUDA graph");
  link.leave(stream);
}

Executor::Recording Executor::record(const Addresses& addresses, Link* link) const {
  const std::shared_lock lock(mutex_);
  DeviceGuard guard(device_);
  RelaxedCapture relaxed;
  Recording recording{key_of(addresses, link)};
  try {
    recording.graph = capture(addresses, link);
  } catch (const std::runtime_error&) {
    cudaGetLastError();
  }
  return recording;
}

void Executor::keep(Recording recording, cudaStream_t stream, const Link* link) const {
  DeviceGuard guard(device_);
  RelaxedCapture relaxed;
  replays::Graph graph;
  try {
    if (recording.graph) {
      graph = instantiate(recording.graph.get());
      // A lack of memory shows here, where it does no harm, and not in the first replay.
      check(cudaGraphUpload(graph.get(), stream), kRecording);
    }
  } catch (const std::runtime_error&) {
    graph.reset();
  }
  recording.graph.reset();
  replays::keep(std::move(recording.key), std::move(graph), gemms_.size(), link);
}

replays::Key Executor::key_of(const Addresses& addresses, const Link* link) const {
  replays::Key key;
  key.reserve(2 * addresses.size() + 8);
  key.push_back(version_);
  for (const uintptr_t address : addresses)
    key.insert(key.end(), {address, allocation_at(address)});
  if (link) {  // The Link drops its graphs when its heaps change.
    key.insert(key.end(), {reinterpret_cast<uintptr_t>(link), link->signature(), link->identity(),
                           link->timeout_ns()});
  }
  return key;
}

Owned<cudaGraph_t> Executor::capture(const Addresses& addresses, Link* link) const {
  // The caller's stream may be the default one, which cannot be captured.
  const Owned<cudaStream_t> own_stream = new_stream();
  const cudaStream_t origin = own_stream.get();
  check(cudaStreamBeginCapture(origin, cudaStreamCaptureModeRelaxed), kRecording);
  cudaGraph_t graph = nullptr;
  try {
    queue_all(addresses, origin, link, true);
  } catch (...) {
    if (cudaStreamEndCapture(origin, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  check(cudaStreamEndCapture(origin, &graph), kRecording);
  return {graph, cudaGraphDestroy};
}

replays::Graph Executor::instantiate(cudaGraph_t graph) const {
  cudaGraphExec_t runnable;
  check(cudaGraphInstantiate(&runnable, graph), kRecording);
  return {runnable, [device = device_](cudaGraphExec_t each) {
            clean_up(device, [each] { cudaGraphExecDestroy(each); });
          }};
}

void Executor::queue_all(const Addresses& addresses, cudaStream_t stream, Link* link,
                         bool capturing) const {
  const steps::Schedule& schedule = capturing && cut_ ? *cut_ : schedule_;
  for (size_t index = 0; index < schedule.steps.size(); ++index) {
    queue(schedule, index, addresses, stream, link, capturing);
  }
}

void Executor::queue(const steps::Schedule& schedule, size_t index, const Addresses& addresses,
                     cudaStream_t stream, Link* link, bool capturing) const {
  const size_t num_edges = capturing ? schedule.graph_edges.size() : 0;
  const auto queue_step = [&](const auto& box) {
    const auto& step = *box;
    const NvtxRange range(step.kName);
    const bool aside = step.stream && !link->options.one_stream;
    const GemmRunner* gemm = gemms_[&schedule == &schedule_ ? index : uncut_index_[index]].get();
    const Context context{aside ? link->side_stream(step.stream) : stream, link, gemm,
                          has_streamed_flags_};
    for (size_t i = 0; i < num_edges; ++i) {
      const steps::Edge& edge = schedule.graph_edges[i];
      if (edge.target == index) link->event(edge.event).hold(context.stream);
    }
    // Assigning to the same copy each time reuses the memory of its lists.
    thread_local std::decay_t<decltype(step)> bound;
    Binding(addresses, context.heap_distances()).bind_into(bound, step);
    bound.queue(context);
    for (size_t i = 0; i < num_edges; ++i) {
      const steps::Edge& edge = schedule.graph_edges[i];
      if (edge.source == index) link->event(edge.event).record(context.stream);
    }
  };
  std::visit(queue_step, schedule.steps.at(index));
}

}  // namespace fp8overlap
