#include "cuda/link.h"

#include <unistd.h>

#include <algorithm>

#include "cuda/driver.h"
#include "cuda/recorder.h"
#include "cuda/replays.h"

namespace fp8overlap {
namespace {

// The watchdog names the rank at fault, so it gets the first word.
constexpr double kSpinGraceS = 3.0;
constexpr size_t kNumCopyStreams = 2;

void write(cudaStream_t stream, uint32_t* flag) {
  CUstreamBatchMemOpParams operation{};
  operation.writeValue.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
  operation.writeValue.address = reinterpret_cast<CUdeviceptr>(flag);
  operation.writeValue.value = 1;
  check(driver().cuStreamBatchMemOp(stream, 1, &operation, 0), "signalling");
}

}  // namespace

Link::Link(int device, Control& control, uintptr_t inboxes, const std::vector<uintptr_t>& polled,
           const std::vector<uintptr_t>& streamed, Options options)
    : options(options), device_(device), pid_(getpid()), control_(control), streamed_(streamed) {
  DeviceGuard guard(device);
  RelaxedCapture relaxed;
  peers_.page = &control.page();
  peers_.inboxes = reinterpret_cast<Inbox*>(inboxes);
  peers_.rank = control.rank;
  peers_.world = control.world;
  peers_.waits_on_page = peers_.inboxes == &control.inbox(control.rank, 0);
  for (int peer = 0; peer < control.world; ++peer) {
    peers_.outboxes[peer] = reinterpret_cast<Inbox*>(polled.at(peer));
  }
  try {
    marks_ = std::make_unique<std::array<Mark, 2>>();
    int normal, urgent;
    check(cudaDeviceGetStreamPriorityRange(&normal, &urgent), "querying stream priorities");
    for (size_t i = 0; i < streams_.size(); ++i) {
      check(cudaStreamCreateWithPriority(&streams_[i], cudaStreamNonBlocking,
                                         i < kNumCopyStreams ? urgent : normal),
            "creating a stream");
    }
    check(cudaMalloc(reinterpret_cast<void**>(&peers_.state), sizeof(DeviceState)),
          "allocating a buffer's counters");
    const auto upload = [this](void* target, const auto& value) {
      check(cudaMemcpyAsync(target, &value, sizeof(value), cudaMemcpyDefault, streams_[0]),
            "initialising a buffer");
      check(cudaStreamSynchronize(streams_[0]), "initialising a buffer");
    };
    DeviceState state{};
    state.one = 1;
    upload(peers_.state, state);
    if (!peers_.waits_on_page) upload(peers_.inboxes, peers_.page->inboxes[control.rank]);
  } catch (...) {
    close();
    throw;
  }
}

void Link::close() {
  if (!marks_) return;
  if (getpid() != pid_) {  // A forked child must not call into CUDA.
    static_cast<void>(marks_.release());
    static_cast<void>(new std::deque<Event>(std::move(events_)));
    return;
  }
  replays::forget(this);
  clean_up(device_, [this] {
    cudaFree(peers_.state);
    for (cudaStream_t stream : streams_) {
      if (stream) cudaStreamDestroy(stream);
    }
  });
  events_.clear();
  marks_.reset();
  cudaGetLastError();
}

void Link::set_heaps(const std::vector<uintptr_t>& heaps) {
  replays::forget(this);
  for (size_t rank = 0; rank < heaps.size(); ++rank) {
    heap_distances_.at(rank) = heaps[rank] - heaps[peers_.rank];
  }
}

void Link::open_mailbox(uintptr_t address) {
  DeviceGuard guard(device_);
  mailbox_ = reinterpret_cast<Mailbox*>(address);
  check(cudaMemsetAsync(mailbox_, 0, sizeof(Mailbox), streams_[0]), "initialising a buffer");
  check(cudaStreamSynchronize(streams_[0]), "initialising a buffer");
}

Mailbox* Link::mailbox() const {
  if (!mailbox_) throw std::logic_error("a small collective needs a buffer with a mailbox");
  return mailbox_;
}

bool Link::captured() const {
  const std::lock_guard lock(recordings_mutex_);
  const auto is_alive = [](const auto& life) { return !life.expired(); };
  return captured_ || std::any_of(recordings_.begin(), recordings_.end(), is_alive);
}

void Link::enter(cudaStream_t stream) {
  DeviceGuard guard(device_);
  capture_ = capture_id(stream);
  if (const auto life = Recorder::life_of_recording(); !life.expired()) {
    const std::lock_guard lock(recordings_mutex_);
    if (!captured()) recordings_.clear();
    recordings_.insert(life);
  } else {
    captured_ |= capture_ != 0;
  }
  Mark& mark = (*marks_)[capture_ != 0];
  if (mark.recorded && mark.capture == capture_ && mark.stream != stream) mark.event.hold(stream);
}

void Link::leave(cudaStream_t stream) {
  DeviceGuard guard(device_);
  Mark& mark = (*marks_)[capture_ != 0];
  mark.event.record(stream);
  mark.stream = stream;
  mark.capture = capture_;
  mark.recorded = true;
}

void Link::abandon(cudaStream_t stream) noexcept {
  clean_up(device_, [&] {
    if (capture_) return;  // The capture is void.
    for (cudaStream_t side : streams_) {
      event(0).record(side);
      event(0).hold(stream);
    }
    leave(stream);
  });
}

bool Link::idle() {
  DeviceGuard guard(device_);
  RelaxedCapture relaxed;
  // The side streams count too: a call that raised half way has not joined them.
  const auto done = [](cudaError_t status) {
    if (status != cudaErrorNotReady) check(status, "waiting for a buffer's calls");
    return status == cudaSuccess;
  };
  if (!done(cudaEventQuery((*marks_)[0].event))) return false;
  for (cudaStream_t stream : streams_) {
    if (!capture_id(stream) && !done(cudaStreamQuery(stream))) return false;
  }
  return true;
}

bool Link::gave_up() const {
  DeviceGuard guard(device_);
  uint32_t unfinished[kNumChannels];
  check(cudaMemcpyAsync(unfinished, peers_.state->unfinished, sizeof(unfinished), cudaMemcpyDefault,
                        streams_[0]),
        "reading a buffer's counters");
  check(cudaStreamSynchronize(streams_[0]), "reading a buffer's counters");
  return *std::max_element(unfinished, unfinished + kNumChannels);
}

Event& Link::event(size_t index) {
  while (events_.size() <= index) events_.emplace_back();
  return events_[index];
}

uint64_t Link::timeout_ns() const { return std::min(control_.timeout_s + kSpinGraceS, 1e9) * 1e9; }

Peers Link::peers(bool has_streamed_flags) const {
  Peers peers = peers_;
  peers.timeout_ns = timeout_ns();
  peers.waits_on_page |= has_streamed_flags;
  return peers;
}

uint32_t* Link::own_flag(const steps::Flag& flag) const {
  switch (flag.place) {
    case steps::Place::kPolled:
      return &peers_.inboxes[flag.index].ready[flag.channel];
    case steps::Place::kStreamed:
      return &control_.inbox(peers_.rank, flag.index).ready[flag.channel];
    default:
      return &peers_.state->local_flags[flag.channel][flag.index];
  }
}

void Link::signal(cudaStream_t stream, int peer, const steps::Flag& flag) const {
  uint32_t* target = own_flag(flag);
  if (flag.place == steps::Place::kPolled) {
    target = &peers_.outboxes[peer]->ready[flag.channel];
  } else if (flag.place == steps::Place::kStreamed) {
    target = &reinterpret_cast<Inbox*>(streamed_[peer])->ready[flag.channel];
  }
  // A copy to or from the host would queue behind others, such as an offload's. Between GPUs it is
  // the other way round: NVIDIA promises no value writes to a peer's memory.
  const bool reaches_peer = flag.place == steps::Place::kPolled && !peers_.waits_on_page;
  if (options.writes_signals || !(reaches_peer || options.one_queue)) return write(stream, target);
  // A copy within the GPU would need an SM.
  const bool on_this_gpu = flag.place == steps::Place::kLocal ||
                           (options.simulated && flag.place == steps::Place::kPolled);
  const uint32_t* one = on_this_gpu ? &peers_.page->one : &peers_.state->one;
  check(cudaMemcpyAsync(target, one, sizeof(uint32_t), cudaMemcpyDefault, stream), "signalling");
}

void Link::wait(cudaStream_t stream, const std::vector<const uint32_t*>& flags) {
  if (flags.empty()) return;
  std::vector<CUstreamBatchMemOpParams> waits(flags.size());
  for (size_t i = 0; i < flags.size(); ++i) {
    waits[i].waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_32;
    waits[i].waitValue.address = reinterpret_cast<CUdeviceptr>(flags[i]);
    waits[i].waitValue.value = 1;
    waits[i].waitValue.flags = CU_STREAM_WAIT_VALUE_EQ;
  }
  check(driver().cuStreamBatchMemOp(stream, waits.size(), waits.data(), 0), "queueing a wait");
}

}  // namespace fp8overlap
