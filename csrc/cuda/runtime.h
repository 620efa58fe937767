// Small helpers over the CUDA runtime.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>

namespace fp8overlap {

void check(cudaError_t status, std::string_view action);
void check(CUresult status, std::string_view action);

// The file behind a handle from dlopen.
std::string path_of(void* library);

struct DeviceInfo {
  int index;
  int num_sms;
  int capability;    // As in 90.
  int shared_bytes;  // The most that a block may ask for.
  int l2_bytes;
  bool under_mps;
};
const DeviceInfo& current_device_info();

// Makes a device current for a scope.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  int previous_;
  int device_;
};

// Lets this thread allocate and pin memory while a stream is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// Runs clean-up on a device. After a CUDA fault, or at exit, there is nothing left to clean.
template <typename Action>
void clean_up(int device, Action action) noexcept {
  try {
    DeviceGuard guard(device);
    RelaxedCapture relaxed;
    action();
  } catch (const std::runtime_error&) {
  }
}

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

// It does not wait for the default stream.
Owned<cudaStream_t> new_stream();

// Zero unless the stream is being captured.
unsigned long long capture_id(cudaStream_t stream);

struct Grid {
  dim3 blocks;
  dim3 threads;
  int shared_bytes = 0;
  int cluster_blocks = 1;  // More need Hopper or a later GPU.
};

// Kernels call the typed `launch` of kernels/launch.cuh instead.
void launch_kernel(const void* kernel, const char* action, const Grid& grid, cudaStream_t stream,
                   const void* params);

class Event {
 public:
  explicit Event(unsigned flags = cudaEventDisableTiming) {
    check(cudaEventCreateWithFlags(&event_, flags), "creating an event");
  }
  Event(const Event&) = delete;
  ~Event() { cudaEventDestroy(event_); }

  operator cudaEvent_t() const { return event_; }
  void record(cudaStream_t stream) { check(cudaEventRecord(event_, stream), "recording an event"); }
  void hold(cudaStream_t stream) {
    check(cudaStreamWaitEvent(stream, event_), "awaiting an event");
  }

 private:
  cudaEvent_t event_;
};

}  // namespace fp8overlap
