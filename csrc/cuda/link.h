// A buffer's resources on its GPU: side streams, events, private words, and where the flags are.
#pragma once

#include <array>
#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "cuda/runtime.h"
#include "host/control.h"
#include "host/mailbox.h"
#include "host/steps.h"
#include "kernels/peers.h"

namespace fp8overlap {

class Link {
 public:
  struct Options {
    // Wait on the stream before each kernel that would spin: that gives up the time slice of a GPU
    // which ranks share. The polled flags must then be in the page.
    bool yielding;
    // The safe mode: all steps run on the caller's stream, one at a time.
    bool one_stream;
    // Whether the process has one hardware queue, in which a value write holds up later kernels.
    bool one_queue;
    // The benchmark simulates the peers, whose signals then come from this same GPU.
    bool simulated;
    // For simulated peers: every signal is a value write.
    bool writes_signals;
  };

  // `inboxes` are this rank's polled ones. `polled` and `streamed` hold this rank's entry among
  // each peer's inboxes of that kind.
  Link(int device, Control& control, uintptr_t inboxes, const std::vector<uintptr_t>& polled,
       const std::vector<uintptr_t>& streamed, Options options);
  Link(const Link&) = delete;
  ~Link() { close(); }
  void close();

  void set_heaps(const std::vector<uintptr_t>& heaps);
  // The bytes from this rank's heap to each rank's.
  const int64_t* heap_distances() const { return heap_distances_.data(); }

  // Clears this rank's. The peers' lie as far from it as their heaps from this rank's.
  void open_mailbox(uintptr_t address);
  Mailbox* mailbox() const;

  // Around each call: they order it after the previous one, whichever stream that was on.
  void enter(cudaStream_t stream);
  void leave(cudaStream_t stream);
  // After a call that raised half way: its memory must not be reused before its steps have run.
  void abandon(cudaStream_t stream) noexcept;
  bool idle();
  // Whether a CUDA graph may still replay one of its calls.
  bool captured() const;
  // Whether an attempt of the latest call gave up. That call must have ended.
  bool gave_up() const;

  cudaStream_t side_stream(int index) const { return streams_.at(index - 1); }
  Event& event(size_t index);

  Peers peers(bool has_streamed_flags) const;
  // How long a kernel polls for a flag before it gives up.
  uint64_t timeout_ns() const;
  uint64_t signature() const { return control_.signature(); }
  uint32_t identity() const { return control_.identity(); }
  uint32_t* own_flag(const steps::Flag& flag) const;
  void signal(cudaStream_t stream, int peer, const steps::Flag& flag) const;
  static void wait(cudaStream_t stream, const std::vector<const uint32_t*>& flags);

  const Options options;

 private:
  // The end of the latest call: one of those that ran eagerly, or one within a capture.
  struct Mark {
    Event event;
    cudaStream_t stream = nullptr;
    unsigned long long capture = 0;
    bool recorded = false;
  };

  int device_;
  int pid_;
  Control& control_;
  Peers peers_;
  Mailbox* mailbox_ = nullptr;
  std::vector<uintptr_t> streamed_;
  std::array<int64_t, kMaxRanks> heap_distances_{};
  std::array<cudaStream_t, 4> streams_{};
  std::deque<Event> events_;
  std::unique_ptr<std::array<Mark, 2>> marks_;
  unsigned long long capture_ = 0;
  // A user's graph may live for ever. The end of a Recorder's graph is known.
  bool captured_ = false;
  std::set<std::weak_ptr<void>, std::owner_less<>> recordings_;
  mutable std::recursive_mutex recordings_mutex_;
};

}  // namespace fp8overlap
