// What a step needs beyond its own fields in order to queue itself.
#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "host/steps.h"
#include "kernels/peers.h"

namespace fp8overlap {

class GemmRunner;
class Link;
struct Mailbox;

class Context {
 public:
  // The step's own stream.
  cudaStream_t stream;
  // Null for a schedule that has no buffer.
  Link* link;
  // Set for a Gemm step.
  const GemmRunner* gemm;
  bool has_streamed_flags;

  Peers peers() const;
  uint64_t signature() const;
  uint32_t identity() const;
  const int64_t* heap_distances() const;
  Mailbox* mailbox() const;
  // One of this rank's flags; null if it is absent.
  uint32_t* address_of(const steps::Flag& flag) const;
  std::vector<const uint32_t*> addresses_of(const std::vector<steps::Flag>& flags) const;
  // For a step that names that flag, among others of its channel.
  Attempt attempt(const steps::Flag& flag, float patience_us) const;
  // Where ranks take turns on a GPU, a stream waits for the flags before the kernel that polls them
  // is launched. That gives up the time slice.
  bool yields() const;
  void yield_until(const std::vector<const uint32_t*>& flags) const;
};

}  // namespace fp8overlap
