// What a kernel needs to take part in the protocol of _schedule/steps.py.
#pragma once

#include "host/page.h"

namespace fp8overlap {

// A buffer's private words in GPU memory. Counters wrap to zero at their last use in a call.
struct DeviceState {
  uint32_t one;    // The source of a signal's 4-byte copy.
  uint32_t count;  // Calls begun.
  uint32_t in_call;
  uint32_t blocks_done;
  uint64_t stamp;
  uint32_t identity;
  alignas(128) uint32_t next_tile;
  alignas(128) uint32_t tiles_done[kMaxRanks];
  alignas(128) uint32_t local_flags[kNumChannels][kMaxRanks];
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
