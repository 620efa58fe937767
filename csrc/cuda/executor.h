// Queues a schedule's steps on a GPU.
#pragma once

#include <memory>
#include <shared_mutex>

#include "cuda/gemm.h"
#include "cuda/link.h"
#include "cuda/replays.h"
#include "host/steps.h"

namespace fp8overlap {

class Executor {
 public:
  Executor(const steps::Schedule& schedule, int device);

  // Finds each GEMM's algorithms. If it returns a number of bytes, `tune` must follow, with that
  // much memory for trial outputs.
  int64_t prepare(cudaStream_t stream, const GemmPolicy& policy);
  void tune(const Addresses& addresses, cudaStream_t stream, char* trial);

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
  // The steps from `first` up to `end`.
  void queue(size_t first, size_t end, const Addresses& addresses, cudaStream_t stream,
             Link* link) const;

  const steps::Schedule& schedule_;
  int device_;
  bool has_streamed_flags_ = false;
  // Unique in the process, and new whenever the GEMMs' algorithms may have changed.
  uint64_t version_ = 0;
  std::vector<std::unique_ptr<GemmRunner>> gemms_;  // By step.
  mutable std::shared_mutex mutex_;                 // Threads share cached plans.
};

}  // namespace fp8overlap
