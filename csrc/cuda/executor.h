// Queues a schedule's steps on a GPU.
#pragma once

#include <memory>
#include <optional>
#include <shared_mutex>

#include "cuda/gemm.h"
#include "cuda/link.h"
#include "cuda/replays.h"
#include "host/schedule.h"

namespace fp8overlap {

class Executor {
 public:
  Executor(const steps::Schedule& schedule, int device);

  // Finds each GEMM's algorithms. If it returns a number of bytes, `tune` must follow, with that
  // much memory for trial outputs.
  int64_t prepare(cudaStream_t stream, const GemmPolicy& policy);
  void tune(const Addresses& addresses, cudaStream_t stream, char* trial);

  // From now on graphs get these steps in place of the schedule's. They have the same Gemm steps,
  // in the same order, and the same regions. _schedule/graph_edges.py explains the cut.
  void set_cut(steps::Schedule cut);

  // Queues the steps, or with `may_replay` launches the graph of an earlier call. `link` is null
  // for a schedule that stays on the caller's stream. If it returns true, the call has come often
  // enough to get a graph: `record` and `keep` should follow.
  bool run(const Addresses& addresses, cudaStream_t stream, Link* link, bool may_replay) const;
  void run_step(size_t index, const Addresses& addresses, cudaStream_t stream, Link* link) const;
  // Like `run`, but as the replay of a graph, which it then discards.
  void run_captured(const Addresses& addresses, cudaStream_t stream, Link& link) const;

  struct Recording {
    replays::Key key;
    // Null if CUDA could not capture the steps.
    Owned<cudaGraph_t> graph{nullptr, cudaGraphDestroy};
  };
  // These two run none of the steps. If they fail, the later calls are queued as before.
  Recording record(const Addresses& addresses, Link* link) const;
  void keep(Recording recording, cudaStream_t stream, const Link* link) const;

  std::string algorithm(size_t index) const {
    return gemms_.at(index) ? gemms_[index]->describe() : "";
  }

 private:
  replays::Key key_of(const Addresses& addresses, const Link* link) const;
  Owned<cudaGraph_t> capture(const Addresses& addresses, Link* link) const;
  replays::Graph instantiate(cudaGraph_t graph) const;
  void queue_all(const Addresses& addresses, cudaStream_t stream, Link* link, bool capturing) const;
  // `schedule` is the constructor's or the cut one.
  void queue(const steps::Schedule& schedule, size_t index, const Addresses& addresses,
             cudaStream_t stream, Link* link, bool capturing) const;

  const steps::Schedule& schedule_;
  std::optional<steps::Schedule> cut_;
  // For each Gemm step of the cut schedule, its index in the other.
  std::vector<size_t> uncut_index_;
  int device_;
  bool has_streamed_flags_ = false;
  // Unique in the process, and new whenever the GEMMs' algorithms may have changed.
  uint64_t version_ = 0;
  std::vector<std::unique_ptr<GemmRunner>> gemms_;  // By step.
  mutable std::shared_mutex mutex_;                 // Threads share cached plans.
};

}  // namespace fp8overlap
