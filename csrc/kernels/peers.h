// What a kernel needs to take part in the protocol of _schedule/steps.py.
#pragma once

#include <vector_types.h>

#include "host/page.h"

namespace fp8overlap {

// The largest grid of a small collective.
constexpr int kMaxSmallBlocks = 160, kMaxSmallWarpsABlock = 16;

// A buffer's private words in GPU memory. Counters wrap to zero at their last use in a call.
struct DeviceState {
  uint32_t one;    // The source of a signal's 4-byte copy.
  uint32_t count;  // Calls begun.
  uint32_t in_call;
  uint32_t blocks_done;
  uint64_t stamp;
  uint32_t identity;
  uint2 small_counts;  // The rounds of small collectives so far, and their kernels.
  // By channel: how much work an attempt has left to its completion. Begin clears it.
  alignas(128) uint32_t unfinished[kNumChannels];
  alignas(128) uint32_t next_tile;
  alignas(128) uint32_t tiles_done[kMaxRanks];
  alignas(128) uint32_t local_flags[kNumChannels][kMaxRanks];
  // Where each warp of a small collective ran out of patience.
  uint32_t small_stops[kMaxSmallBlocks * kMaxSmallWarpsABlock];
};

// What a kernel on all SMs knows of its attempt (see _schedule/steps.py).
struct Attempt {
  uint32_t* unfinished = nullptr;  // Null if the step names no flags.
  uint64_t patience_ns = 0;        // 0 in the completion.

  FO_ANYWHERE bool completes() const { return unfinished && !patience_ns; }
};

struct Peers {
  DeviceState* state = nullptr;
  Page* page = nullptr;
  Inbox* inboxes = nullptr;         // This rank's, by sender: those that kernels poll.
  Inbox* outboxes[kMaxRanks] = {};  // This rank's entry among each peer's.
  uint64_t timeout_ns = 0;
  int rank = 0;
  int world = 1;
  // Whether the call waits on flags in the page. The watchdog raises those when the buffer fails,
  // so then a flag that is up proves nothing, and the page's failure word has to be read as well.
  bool waits_on_page = false;
};

}  // namespace fp8overlap
