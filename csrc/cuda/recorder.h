// Records whatever is queued on a stream of its own, as one CUDA graph.
#pragma once

#include "cuda/runtime.h"

namespace fp8overlap {

class Recorder {
 public:
  explicit Recorder(int device);

  cudaStream_t stream() const { return stream_.get(); }
  void begin();
  // False if something was done that a graph cannot hold. The stream can then be used again.
  bool end();
  void replay(cudaStream_t stream) const;
  // Replays that have been queued still run.
  void forget() { graph_.reset(), life_.reset(); }

  // Expires with the graph that this thread is recording. Empty if no Recorder is at work.
  static std::weak_ptr<void> life_of_recording();

 private:
  int device_;
  std::shared_ptr<void> life_;
  Owned<cudaStream_t> stream_{nullptr, cudaStreamDestroy};
  Owned<cudaGraphExec_t> graph_{nullptr, cudaGraphExecDestroy};
};

}  // namespace fp8overlap
