// The control page: host memory that all ranks of a buffer map, and that their GPUs can reach.
// It holds the flags that streams wait on, each rank's progress, and the sticky failure word.
#pragma once

#include "host/matrix.h"

namespace fp8overlap {

// Raise this with every change to the page, the schedules or the messages between ranks.
constexpr int kProtocolVersion = 6;
constexpr int kNumChannels = 8;
constexpr int kNoteBytes = 1024;
constexpr int kNumCallNames = 64;

enum class Cause : uint32_t { kNone, kMismatch, kStalled, kOverlap, kGone, kRaised, kRefused };

// What one rank writes for one other. Before the first call only `acknowledged` is set.
struct alignas(32) Inbox {
  uint32_t acknowledged;         // The sender has finished its previous call.
  uint32_t ready[kNumChannels];  // The sender's data have arrived.
  uint32_t failed;               // The sender's GPU gave up on a wait.
  uint64_t stamp;                // The call that the sender is in.
  uint32_t identity;             // The layer that makes it.
  // Written by the reader, in the page: a kernel has long been polling for the sender. The watchdog
  // cannot see flags in GPU memory, and names a stalled rank by this.
  uint32_t overdue;
};

// A stamp is the count of calls so far (16 bits), a hash of the call (40), and the count of calls
// that the rank has refused (8). The GPU adds the first, so a captured call stamps correctly.
constexpr int kCountShift = 48;
constexpr uint64_t kSignatureMask = (uint64_t{1} << kCountShift) - 1;
constexpr uint64_t kRefusalMask = 0xff;

FO_ANYWHERE uint64_t make_stamp(uint32_t count, uint64_t signature) {
  return uint64_t{count} << kCountShift | signature;
}
FO_ANYWHERE uint16_t count_in(uint64_t stamp) { return stamp >> kCountShift; }

// An identity tells layers of one shape apart: how many of them the rank has built (16 bits), and
// which of those calls (16). It is 0 if unknown. Ranks that built different numbers cannot compare.
FO_ANYWHERE bool are_other_layers(uint32_t identity, uint32_t other) {
  return identity >> 16 == other >> 16 && identity != other;
}

struct CallName {
  uint64_t hash;
  char text[504];
};

struct RankStatus {
  // Written by whatever runs the steps: the GPU, or the CPU executor.
  alignas(128) uint64_t begun;  // A stamp.
  uint32_t finished;            // A count.
  uint32_t identity;            // May lag behind `begun`: read it only after a failure.
  // Written by the watchdog: a clock that stands still while the process is suspended. It is 0 if
  // there is no watchdog.
  alignas(128) uint64_t awake_ns;
  // Written by the calling thread.
  alignas(128) uint32_t issued;
  uint32_t refusals;
  uint32_t refused_at;  // `issued` at the latest refusal.
  uint32_t left;
  char refusal[kNoteBytes];
  char departure[kNoteBytes];
  CallName names[kNumCallNames];
};

struct Page {
  alignas(128) uint32_t failed;  // A Cause. Once set it stays set.
  uint32_t one;                  // The source of a signal's 4-byte copy.
  // The first CPU to fail the buffer fills these in. A GPU sets `failed` alone.
  alignas(128) uint32_t claimed;
  uint32_t recorded;
  Cause cause;
  int32_t culprit;
  char note[kNoteBytes];
  alignas(128) Inbox inboxes[kMaxRanks][kMaxRanks];  // By reader, then sender.
  RankStatus ranks[kMaxRanks];
};

}  // namespace fp8overlap
