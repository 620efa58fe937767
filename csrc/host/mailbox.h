// The memory through which small collectives travel. kernels/packets.cuh has their protocol.
#pragma once

#include "host/matrix.h"

namespace fp8overlap {

// The most that a rank receives in one round. _schedule/steps.py has the same limit.
constexpr int64_t kMaxRoundBytes = 4 << 20;

// Both parts are double: rounds take turns at the halves, and kernels at the headers.
struct Mailbox {
  // Packets carry 12 bytes in 16, and each sender's last ones are padded.
  static constexpr int64_t kHalfBytes = kMaxRoundBytes / 8 * 11;

  alignas(2048) char headers[2][kMaxRanks][32];
  char halves[2][kHalfBytes];
};

}  // namespace fp8overlap
