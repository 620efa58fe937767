#include "cuda/recorder.h"

namespace fp8overlap {
namespace {

thread_local std::weak_ptr<void> recording;

}  // namespace

std::weak_ptr<void> Recorder::life_of_recording() { return recording; }

Recorder::Recorder(int device) : device_(device) {
  DeviceGuard guard(device);
  stream_ = new_stream();
}

void Recorder::begin() {
  DeviceGuard guard(device_);
  forget();
  check(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeRelaxed), "recording a CUDA graph");
  recording = life_ = std::make_shared<char>();
}

bool Recorder::end() {
  DeviceGuard guard(device_);
  recording.reset();
  cudaGraph_t recorded = nullptr;
  cudaGraphExec_t graph = nullptr;
  if (cudaStreamEndCapture(stream(), &recorded) == cudaSuccess) {
    if (cudaGraphInstantiate(&graph, recorded) == cudaSuccess) graph_.reset(graph);
    cudaGraphDestroy(recorded);
  }
  cudaGetLastError();
  return graph_ != nullptr;
}

void Recorder::replay(cudaStream_t stream) const {
  DeviceGuard guard(device_);
  check(cudaGraphLaunch(graph_.get(), stream), "replaying a CUDA graph");
}

}  // namespace fp8overlap
