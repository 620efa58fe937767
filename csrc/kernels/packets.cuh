// How small collectives send data: in packets of 16 bytes, which are written and read atomically.
// A packet holds 12 bytes and the number of its round. So a reader that finds that number has the
// data, with no fence and no separate flag, and the data may have any value.
//
// Mailboxes hold nothing but packets, and rounds are counted on the GPU, so nothing is ever cleared
// and a graph replays correctly. An old packet could pass for a new one only after exactly 2^32
// rounds in which nothing was written over it.
//
// Rounds use the mailbox's two halves in turn, which needs no acknowledgement. Before a rank sends
// in round n, it has heard from every peer in round n - 1. Either that peer was then in a later
// kernel than that of round n - 2, or what it sent was the sum of all that it got in n - 2.
#pragma once

#include "host/matrix.h"

namespace fp8overlap {

__device__ __forceinline__ void store_packet(char* at, uint32_t a, uint32_t b, uint32_t c,
                                             uint32_t round) {
  asm volatile(
      "{.reg .b64 low, high; .reg .b128 all; mov.b64 low, {%1, %2}; mov.b64 high, {%3, %4};"
      " mov.b128 all, {low, high}; st.relaxed.sys.global.b128 [%0], all;}" ::"l"(at),
      "r"(a), "r"(b), "r"(c), "r"(round));
}

// Its `w` is the round.
__device__ __forceinline__ uint4 load_packet(const char* at) {
  uint4 packet;
  asm volatile(
      "{.reg .b64 low, high; .reg .b128 all; ld.relaxed.sys.global.b128 all, [%4];"
      " mov.b128 {low, high}, all; mov.b64 {%0, %1}, low; mov.b64 {%2, %3}, high;}"
      : "=r"(packet.x), "=r"(packet.y), "=r"(packet.z), "=r"(packet.w)
      : "l"(at));
  return packet;
}

// A warp moves a chunk at a time. Each lane has three 16-byte vectors of it, as four packets.
constexpr int kLaneVectors = 3, kLanePackets = 4;
constexpr int kChunkVectors = 32 * kLaneVectors;
constexpr int kPacketRowBytes = 32 * 16;  // One packet of each lane.
constexpr int kChunkBytes = kLanePackets * kPacketRowBytes;

struct Vectors {
  uint4 each[kLaneVectors];

  // `at` is the lane's first packet.
  __device__ __forceinline__ void send(char* at, uint32_t round) const {
#pragma unroll
    for (int i = 0; i < kLaneVectors; ++i) {
      store_packet(at + i * kPacketRowBytes, each[i].x, each[i].y, each[i].z, round);
    }
    store_packet(at + kLaneVectors * kPacketRowBytes, each[0].w, each[1].w, each[2].w, round);
  }
};

struct Packets {
  uint4 each[kLanePackets];

  __device__ __forceinline__ void load(const char* at) {
#pragma unroll
    for (int i = 0; i < kLanePackets; ++i) each[i] = load_packet(at + i * kPacketRowBytes);
  }
  __device__ __forceinline__ bool are_of(uint32_t round) const {
    return !(each[0].w ^ round | each[1].w ^ round | each[2].w ^ round | each[3].w ^ round);
  }
  __device__ __forceinline__ Vectors vectors() const {
    const auto& [a, b, c, rest] = each;
    return {{{a.x, a.y, a.z, rest.x}, {b.x, b.y, b.z, rest.y}, {c.x, c.y, c.z, rest.z}}};
  }
};

}  // namespace fp8overlap
