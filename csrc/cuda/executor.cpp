#include "cuda/executor.h"

#include <algorithm>

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#else
#define nvtxRangePushA(name) static_cast<void>(name)
#define nvtxRangePop()
#endif

#include "kernels/kernels.h"

namespace fp8overlap {
namespace {

constexpr const char* kStepNames[] = {
    "Record",           "Await", "Begin", "Finish", "Push",  "Signal", "Wait", "Poll",
    "Exchange",         "Copy",  "Zero",  "Gemm",   "Fused", "Reduce", "Amax", "Cast",
    "UpdateAmaxHistory"};
static_assert(std::size(kStepNames) == std::variant_size_v<decltype(steps::Step::action)>);

struct NvtxRange {
  explicit NvtxRange(const char* name) { nvtxRangePushA(name); }
  ~NvtxRange() { nvtxRangePop(); }
};

void copy(const Matrix& source, const Matrix& target, cudaStream_t stream) {
  const int64_t width = source.line_bytes();
  const bool dense = source.leading_bytes() == width && target.leading_bytes() == width;
  check(dense || source.rows == 1 ? cudaMemcpyAsync(target.data, source.data, source.rows * width,
                                                    cudaMemcpyDefault, stream)
                                  : cudaMemcpy2DAsync(target.data, target.leading_bytes(),
                                                      source.data, source.leading_bytes(), width,
                                                      source.rows, cudaMemcpyDefault, stream),
        "queueing a copy");
}

// Queues one step.
struct Visitor {
  const Addresses& addresses;
  cudaStream_t stream;
  Link* link;
  const std::optional<GemmRunner>& gemm;
  bool has_streamed_flags;

  template <typename T>
  auto in(const T& view) const {
    return view.in(addresses);
  }
  Peers peers() const { return link ? link->peers(has_streamed_flags) : Peers{}; }
  int spare_sms() const { return link ? link->options.spare_sms : 0; }
  uint32_t* flag(const std::optional<steps::Flag>& which) const {
    return which ? link->own_flag(*which) : nullptr;
  }
  std::vector<const uint32_t*> addresses_of(const std::vector<steps::Flag>& flags) const {
    std::vector<const uint32_t*> words;
    for (const auto& each : flags) words.push_back(flag(each));
    return words;
  }

  void operator()(const steps::Record& step) const { link->event(step.event).record(stream); }
  void operator()(const steps::Await& step) const { link->event(step.event).hold(stream); }
  void operator()(const steps::Signal& step) const { link->signal(stream, step.peer, step.flag); }
  void operator()(const steps::Copy& step) const { copy(in(step.source), in(step.target), stream); }
  void operator()(const steps::Gemm&) const { gemm.value().run(addresses, stream); }
  void operator()(const steps::Exchange&) const {
    throw std::logic_error("an Exchange step needs the collective transport");
  }

  void operator()(const steps::Push& step) const {
    Matrix target = in(step.target);
    target.data += link->distance_to_heap(step.peer);
    copy(in(step.source), target, stream);
  }

  void operator()(const steps::Wait& step) const { Link::wait(stream, addresses_of(step.flags)); }

  void operator()(const steps::Poll& step) const {
    const auto flags = addresses_of(step.flags);
    if (flags.size() > kMaxRanks) throw std::logic_error("too many flags");
    PollParams params{peers(), {}};
    std::copy(flags.begin(), flags.end(), params.flags);
    if (link->options.yielding) Link::wait(stream, flags);
    launch_poll(params, stream);
  }

  void operator()(const steps::Zero& step) const {
    const Matrix target = in(step.target);
    if (target.empty()) return;
    check(cudaMemsetAsync(target.data, 0, target.rows * target.line_bytes(), stream), "zeroing");
  }

  void operator()(const steps::Begin& step) const {
    BeginParams params{peers(), {}, {}, link->signature(), 0, step.announce};
    for (const auto& [source, target] : step.shares) {
      if (params.num_shares == kMaxShares) throw std::logic_error("too many shares");
      params.shares[params.num_shares++] = {in(source), in(target),
                                            target.region + 1u == addresses.size()};
    }
    std::vector<const uint32_t*> acknowledgements;
    for (int peer = 0; peer < params.peers.world; ++peer) {
      params.heap_distances[peer] = link->distance_to_heap(peer);
      if (link->options.yielding && peer != params.peers.rank) {
        acknowledgements.push_back(&params.peers.inboxes[peer].acknowledged);
      }
    }
    Link::wait(stream, acknowledgements);
    launch_begin(params, stream);
  }

  void operator()(const steps::Finish& step) const {
    if (step.outputs.size() > kMaxOutputs) throw std::logic_error("too many outputs");
    FinishParams params{peers(), {}, 0};
    for (const auto& out : step.outputs) params.outputs[params.num_outputs++] = in(out);
    launch_finish(params, stream);
  }

  void operator()(const steps::Reduce& step) const {
    ReduceParams params;
    params.peers = peers();
    params.bias = in(step.bias).data;
    params.out = in(step.out);
    std::vector<const uint32_t*> flags;
    for (size_t i = 0; i < step.parts.size(); ++i) {
      params.add(in(step.parts[i]), flag(step.waits[i]));
      if (step.waits[i] && link->options.yielding) flags.push_back(flag(step.waits[i]));
    }
    Link::wait(stream, flags);
    launch_reduce(params, spare_sms(), stream);
  }

  void operator()(const steps::Fused& step) const {
    FusedProblem problem{peers(),    in(step.x),      in(step.own),      in(step.wire),
                         {},         step.order,      step.bands,        {},
                         {},         step.shard_rows, step.segment_rows, step.wire_stride,
                         step.width, spare_sms(),     step.fast_accum};
    for (const auto& [weight, bias, out] : step.products) {
      problem.products.push_back({in(weight), in(bias).data, in(out)});
    }
    for (const auto& each : step.waits) problem.waits.push_back(flag(each));
    for (const auto& each : step.signals) problem.signals.push_back(flag(each));
#ifdef FO_WITH_HOPPER
    launch_fused(problem, stream);
#else
    throw std::logic_error("this build has no fused kernel");
#endif
  }

  void operator()(const steps::Amax& step) const {
    launch_amax({in(step.source), in(step.partials), in(step.by_row), in(step.by_col),
                 in(step.history), in(step.reset)},
                stream);
  }

  void operator()(const steps::Cast& step) const {
    const auto target = [this](const steps::Target& each) {
      return CastParams::Target{in(each.operand), in(each.bounds), static_cast<bool>(each.operand),
                                each.given};
    };
    launch_cast({in(step.source),
                 {target(step.straight), target(step.transposed)},
                 reinterpret_cast<float*>(in(step.observed).data),
                 step.headroom,
                 step.power_of_two,
                 0},
                stream);
  }

  void operator()(const steps::UpdateAmaxHistory& step) const {
    HistoryParams params{in(step.history), {}};
    for (size_t i = 0; i < std::size(params.observed); ++i) {
      params.observed[i] = in(step.observed.at(i)).at<float>(0);
    }
    launch_remember(params, stream);
  }
};

}  // namespace

Executor::Executor(const steps::Schedule& schedule, int device)
    : schedule_(schedule), device_(device), gemms_(schedule.steps.size()) {
  for (const auto& step : schedule.steps) {
    const auto* wait = std::get_if<steps::Wait>(&step.action);
    has_streamed_flags_ |= wait && wait->flags.at(0).place == steps::Place::kStreamed;
  }
}

int64_t Executor::prepare(cudaStream_t stream, const GemmPolicy& policy) {
  const std::unique_lock lock(mutex_);
  DeviceGuard guard(device_);
  const bool capturing = capture_id(stream);
  int64_t trial_bytes = 0;
  for (size_t i = 0; i < gemms_.size(); ++i) {
    if (const auto* gemm = std::get_if<steps::Gemm>(&schedule_.steps[i].action)) {
      gemms_[i].emplace(schedule_.name, *gemm, device_, policy, capturing);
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
  queue_all(addresses, stream, link);
}

bool Executor::run_unless_captured(const Addresses& addresses, cudaStream_t stream) const {
  const std::shared_lock lock(mutex_);
  DeviceGuard guard(device_);
  if (capture_id(stream)) return false;
  queue_all(addresses, stream, nullptr);
  return true;
}

void Executor::run_step(size_t index, const Addresses& addresses, cudaStream_t stream,
                        Link* link) const {
  const std::shared_lock lock(mutex_);
  DeviceGuard guard(device_);
  queue(index, addresses, stream, link);
}

void Executor::queue_all(const Addresses& addresses, cudaStream_t stream, Link* link) const {
  const NvtxRange range(schedule_.name.c_str());
  if (link) link->enter(stream);
  try {
    for (size_t index = 0; index < gemms_.size(); ++index) queue(index, addresses, stream, link);
  } catch (...) {
    if (link) link->abandon(stream);
    throw;
  }
  if (link) link->leave(stream);
}

void Executor::queue(size_t index, const Addresses& addresses, cudaStream_t stream,
                     Link* link) const {
  const steps::Step& step = schedule_.steps.at(index);
  const NvtxRange range(kStepNames[step.action.index()]);
  if (step.stream) stream = link->side_stream(step.stream);
  std::visit(Visitor{addresses, stream, link, gemms_[index], has_streamed_flags_}, step.action);
}

}  // namespace fp8overlap
