// Queues a schedule's steps on a GPU.
#pragma once

#include <memory>
#include <shared_mutex>

#include "cuda/gemm.h"
#include "cuda/link.h"
#include "host/steps.h"

namespace fp8overlap {

class Executor {
 public:
  Executor(const steps::Schedule& schedule, int device);

  // Finds each GEMM's algorithms. If it returns a number of bytes, `tune` must follow, with that
  // much memory for trial outputs.
  int64_t prepare(cudaStream_t stream, const GemmPolicy& policy);
  void tune(const Addresses& addresses, cudaStream_t stream, char* trial);

  // `link` is null for a schedule that stays on the caller's stream.
  void run(const Addresses& addresses, cudaStream_t stream, Link* link) const;
  void run_step(size_t index, const Addresses& addresses, cudaStream_t stream, Link* link) const;
  // Like `run`, but as the replay of a graph, which it then discards.
  void run_captured(const Addresses& addresses, cudaStream_t stream, Link& link) const;
  std::string algorithm(size_t index) const {
    return gemms_.at(index) ? gemms_[index]->describe() : "";
  }

 private:
  // The steps from `first` up to `end`.
  void queue(size_t first, size_t end, const Addresses& addresses, cudaStream_t stream,
             Link* link) const;

  const steps::Schedule& schedule_;
  int device_;
  bool has_streamed_flags_ = false;
  std::vector<std::unique_ptr<GemmRunner>> gemms_;  // By step.
  mutable std::shared_mutex mutex_;                 // Threads share cached plans.
};

}  // namespace fp8overlap
