// Raising and awaiting flags inside kernels. Every wait ends: by the flag, by a failure of the
// buffer, or by its timeout.
#pragma once

#include <cuda/atomic>
#include <cuda/ptx>

#include "kernels/peers.h"

namespace fp8overlap {

template <typename T>
using SystemWord = cuda::atomic_ref<T, cuda::thread_scope_system>;
template <typename T>
using DeviceWord = cuda::atomic_ref<T, cuda::thread_scope_device>;

template <typename T>
__device__ __forceinline__ T load_acquire(const T& word) {
  return SystemWord<T>(const_cast<T&>(word)).load(cuda::memory_order_acquire);
}
template <typename T>
__device__ __forceinline__ T load_relaxed(const T& word) {
  return SystemWord<T>(const_cast<T&>(word)).load(cuda::memory_order_relaxed);
}
template <typename T, typename U>
__device__ __forceinline__ void store_release(T& word, U value) {
  SystemWord<T>(word).store(static_cast<T>(value), cuda::memory_order_release);
}
template <typename T, typename U>
__device__ __forceinline__ void store_relaxed(T& word, U value) {
  SystemWord<T>(word).store(static_cast<T>(value), cuda::memory_order_relaxed);
}

// Fails the buffer, and tells every rank's GPU. Copies that are queued still run and may carry
// garbage, so the peers must know before this kernel ends.
__device__ inline void give_up(const Peers& peers, Cause cause) {
  if (!load_relaxed(peers.page->failed)) store_relaxed(peers.page->failed, cause);
#pragma unroll 1
  for (int peer = 0; peer < peers.world; ++peer) store_relaxed(peers.outboxes[peer]->failed, 1);
  __threadfence_system();
}

// Tells the watchdog whose flag this rank is missing, or that it has come.
__device__ inline void mark_overdue(const Peers& peers, const uint32_t& flag, bool overdue) {
  const uintptr_t sender =
      (reinterpret_cast<uintptr_t>(&flag) - reinterpret_cast<uintptr_t>(peers.inboxes)) /
      sizeof(Inbox);
  if (sender < peers.world) store_relaxed(peers.page->inboxes[peers.rank][sender].overdue, overdue);
}

// Tells a wait without patience when to end. It reads the page, across PCIe, so ask it rarely.
class LongWait {
 public:
  __device__ uint64_t waited_ns() const { return cuda::ptx::get_sreg_globaltimer() - start_; }

  // True if the buffer has failed, or fails now because the timeout has passed. The time for which
  // the process was suspended does not count.
  __device__ bool gives_up(const Peers& peers) {
    const uint64_t awake_ns = load_relaxed(peers.page->ranks[peers.rank].awake_ns);
    if (!first_awake_ns_) first_awake_ns_ = awake_ns;
    const bool over = (awake_ns ? awake_ns - first_awake_ns_ : waited_ns()) > peers.timeout_ns ||
                      load_relaxed(peers.page->failed);
    if (over) give_up(peers, Cause::kStalled);
    return over;
  }

 private:
  const uint64_t start_ = cuda::ptx::get_sreg_globaltimer();
  uint64_t first_awake_ns_ = 0;
};

// For a kernel of many blocks, which must not hold their SMs for long. False if the flag is down.
__device__ inline bool wait_briefly(const uint32_t& flag, uint64_t patience_ns) {
  if (load_acquire(flag)) return true;
  const uint64_t start = cuda::ptx::get_sreg_globaltimer();
  while (!load_acquire(flag)) {
    if (cuda::ptx::get_sreg_globaltimer() - start > patience_ns) return false;
  }
  return true;
}

// For one block of a kernel. False if it gave up, which fails the buffer.
__device__ inline bool wait_for(const Peers& peers, const uint32_t& flag) {
  constexpr uint64_t kLookEveryNs = 200'000, kLooksPerPageRead = 256;
  if (load_acquire(flag)) return true;
  LongWait wait;
  uint32_t looks = 1;
  while (!load_acquire(flag)) {
    if (wait.waited_ns() < looks * kLookEveryNs) continue;
    const bool reads_page = looks++ % kLooksPerPageRead == 0;
    if (reads_page) mark_overdue(peers, flag, true);
    if ((reads_page || load_relaxed(peers.inboxes[peers.rank].failed)) && wait.gives_up(peers)) {
      return false;
    }
  }
  if (looks > kLooksPerPageRead) mark_overdue(peers, flag, false);
  return true;
}

}  // namespace fp8overlap
