// One warp's part in a small collective. Its work comes in items, mostly of one chunk. An item that
// receives returns false, having changed nothing, if its packets do not come within the patience.
#pragma once

#include "host/mailbox.h"
#include "host/steps.h"
#include "kernels/numbers.cuh"
#include "kernels/packets.cuh"
#include "kernels/protocol.cuh"

namespace fp8overlap {

// Divides by a multiplication. That is exact up to kLimit, which a message's vectors stay below.
struct Divisor {
  static constexpr uint32_t kLimit = 1 << 20;
  uint32_t value;
  uint64_t inverse;

  static Divisor of(uint32_t value) {
    return {value, value ? static_cast<uint64_t>(ceil_div(int64_t{1} << 40, value)) : 0};
  }
  __device__ __forceinline__ uint32_t quotient(uint32_t n) const { return n * inverse >> 40; }
  __device__ __forceinline__ uint32_t remainder(uint32_t n) const {
    return n - quotient(n) * value;
  }
};

// A matrix as a sequence of 16-byte vectors.
struct VectorRows {
  char* data;
  int64_t gap_bytes;  // Between two rows.
  Divisor per_row;

  __device__ __forceinline__ uint4* at(uint32_t vector) const {
    return reinterpret_cast<uint4*>(data + per_row.quotient(vector) * gap_bytes) + vector;
  }
};

struct SmallParams {
  // A rank's vectors of the whole matrix: its shard, or those that it adds up.
  struct Part {
    uint32_t start, count;
  };
  VectorRows source, out;
  const char* bias;
  Mailbox* mailbox;
  uint64_t signature, patience_ns;
  uint32_t identity, slot_bytes;
  // Of the longest message. A gather's scales follow its data, in chunks of one packet a lane.
  uint32_t data_chunks, scale_chunks;
  steps::Pattern pattern;
  bool is_call;
  Divisor num_peers;
  Peers peers;
  Part parts[kMaxRanks];
  int64_t heap_distances[kMaxRanks];
  Scales source_scales, out_scales;
  uint32_t scales_per_row;
  Matrix poisoned;

  FO_ANYWHERE bool broadcasts() const {
    return pattern == steps::Pattern::kGather || pattern == steps::Pattern::kOneShot;
  }
  FO_ANYWHERE uint32_t num_sends() const {
    return (data_chunks + scale_chunks) * (broadcasts() ? 1 : peers.world - 1);
  }
  FO_ANYWHERE uint32_t num_sums() const {
    return pattern == steps::Pattern::kGather ? 0 : data_chunks;
  }
  FO_ANYWHERE uint32_t num_copies() const {
    const bool copies = pattern == steps::Pattern::kGather || pattern == steps::Pattern::kTwoShot;
    return copies ? (data_chunks + scale_chunks) * (peers.world - 1) : 0;
  }
};

// kType is that of the sums; a gather has none, and takes an FP8 type.
template <Type kType>
class SmallWarp {
 public:
  __device__ __forceinline__ explicit SmallWarp(const SmallParams& params)
      : params_(params),
        peers_(params.peers),
        counts_(__ldcg(&params.peers.state->small_counts)),
        calls_(__ldcg(&params.peers.state->count)),
        in_call_(__ldcg(&params.peers.state->in_call)),
        failed_(__ldcg(&params.peers.inboxes[params.peers.rank].failed)) {}

  __device__ __forceinline__ uint2 counts_afterwards() const { return {last_round(), number()}; }
  __device__ __forceinline__ uint16_t call_count() const { return calls_ + 1; }

  // Tells the peers which call this is.
  __device__ __forceinline__ void send_headers() {
    const Entry entry = this->entry();
    // Inside a larger call, this orders the peers after what Begin and Share have stored there.
    if (!params_.is_call) __threadfence_system();
    if (is_peer(lane())) {
      store_packet(on(lane(), params_.mailbox->headers[number() % 2][peers_.rank]), entry.stamp,
                   entry.stamp >> 32, entry.identity, number());
    } else if (lane() == peers_.rank && params_.is_call) {
      // After a failure the watchdogs go on seeing the call that it hit.
      if (!(in_call_ | failed_)) show_progress(true);
      if (atomicExch(&peers_.state->in_call, 1) | failed_) give_up(peers_, Cause::kOverlap);
    }
  }

  // Tells the watchdogs of this call, in one write. A kernel ends only once that has crossed PCIe.
  // So they hear at its start that it has finished, which it takes back if a peer is late.
  __device__ __forceinline__ void show_progress(bool finished) const {
    static_assert(offsetof(RankStatus, finished) == 8 && offsetof(RankStatus, identity) == 12);
    const uint64_t stamp = entry().stamp;
    store_packet(reinterpret_cast<char*>(&peers_.page->ranks[peers_.rank]), stamp, stamp >> 32,
                 finished ? call_count() : calls_, params_.identity);
  }

  __device__ __forceinline__ bool has_shown() const {
    // The count alone does not tell: a call behind a failed one has the same.
    const RankStatus& status = peers_.page->ranks[peers_.rank];
    return load_relaxed(status.begun) == entry().stamp &&
           load_relaxed(status.identity) == params_.identity;
  }

  // Sets `faulty` if a peer is in another call, or the buffer has failed.
  __device__ __forceinline__ bool check_headers(bool& faulty, bool tells_watchdog) {
    const Entry entry = this->entry();
    const bool listens = is_peer(lane());
    uint4 header{};
    const bool arrived = await([&] {
      if (listens) header = load_packet(params_.mailbox->headers[number() % 2][lane()]);
      return !listens || header.w == number();
    });
    if (listens && tells_watchdog) {
      store_relaxed(peers_.page->inboxes[peers_.rank][lane()].overdue, header.w != number());
    }
    if (!arrived) return false;
    if (!params_.is_call) __threadfence_system();
    faulty |= listens && ((uint64_t{header.y} << 32 | header.x) != entry.stamp ||
                          are_other_layers(entry.identity, header.z));
    faulty |= lane() < peers_.world && load_relaxed(peers_.inboxes[lane()].failed);
    return true;
  }

  __device__ __forceinline__ void send(uint32_t item) const {
    if (kGathers && item >= params_.data_chunks) return send_scales(item - params_.data_chunks);
    if (kGathers || params_.broadcasts()) {
      const Chunk chunk(params_.parts[peers_.rank], item);
      const Vectors values = chunk.load(params_.source, 0);
      broadcast(chunk, values, first_round());
      if (kGathers) chunk.store(params_.out, chunk.start, values);
      return;
    }
    const int peer = receiver(params_.num_peers.remainder(item) + 1);
    const Chunk chunk(params_.parts[peer], params_.num_peers.quotient(item));
    const Vectors values = chunk.load(params_.source, chunk.start);
    if (chunk.has(0)) values.send(outbox(peer, first_round()) + chunk.offset(), first_round());
  }

  // Adds a chunk of this rank's part, in rank order, and in a two-shot all-reduce sends it on.
  __device__ __forceinline__ bool add(uint32_t item) const {
    constexpr int kAtOnce = 3;
    const Chunk chunk(params_.parts[peers_.rank], item);
    const Vectors own = chunk.load(params_.source, chunk.start);
    const int num_slots = peers_.world - 1;
    Sums sums;
#pragma unroll 1
    for (int first = 0; first < num_slots; first += kAtOnce) {
      Packets packets[kAtOnce] = {};
      // Reading again what has come would take bandwidth from the rank that is late.
      bool missing[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) missing[i] = first + i < num_slots && chunk.has(0);
      const bool arrived = await([&] {
        bool all = true;
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          if (missing[i]) packets[i].load(inbox(first + i, first_round()) + chunk.offset());
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          missing[i] &= !packets[i].are_of(first_round());
          all &= !missing[i];
        }
        return all;
      });
      if (!arrived) return false;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i >= num_slots) break;
        if (first + i == peers_.rank) sums.add(own);
        sums.add(packets[i].vectors());
      }
    }
    if (peers_.rank == num_slots) sums.add(own);
    if (params_.bias) sums.add(load_bias(chunk));
    const Vectors total = sums.rounded();
    if (params_.pattern == steps::Pattern::kTwoShot) broadcast(chunk, total, last_round());
    chunk.store(params_.out, params_.pattern == steps::Pattern::kScatter ? 0 : chunk.start, total);
    return true;
  }

  // Copies a chunk of a peer's part into the output.
  __device__ __forceinline__ bool copy(uint32_t item) const {
    const uint32_t slot = params_.num_peers.remainder(item),
                   index = params_.num_peers.quotient(item);
    const SmallParams::Part part = params_.parts[slot + (slot >= peers_.rank)];
    const char* message = inbox(slot, last_round());
    if (kGathers && index >= params_.data_chunks) {
      const ScaleChunk chunk(params_, part, index - params_.data_chunks);
      uint4 packet{};
      const bool arrived = await([&] {
        if (chunk.has(0)) packet = load_packet(message + chunk.offset());
        return packet.w == last_round() || !chunk.has(0);
      });
      if (arrived) chunk.store({packet.x, packet.y, packet.z});
      return arrived;
    }
    const Chunk chunk(part, index);
    Packets packets{};
    const bool arrived = await([&] {
      if (chunk.has(0)) packets.load(message + chunk.offset());
      return packets.are_of(last_round()) || !chunk.has(0);
    });
    if (arrived) chunk.store(params_.out, chunk.start, packets.vectors());
    return arrived;
  }

 private:
  static constexpr bool kGathers = is_fp8(kType);

  __device__ __forceinline__ static int lane() { return threadIdx.x % 32; }

  // This lane's vectors of one chunk of a part.
  struct Chunk : SmallParams::Part {
    uint32_t index;

    __device__ __forceinline__ Chunk(SmallParams::Part part, uint32_t index)
        : Part(part), index(index) {}
    __device__ __forceinline__ uint32_t vector(int i) const {
      return index * kChunkVectors + 32 * i + lane();
    }
    __device__ __forceinline__ bool has(int i) const { return vector(i) < count; }
    __device__ __forceinline__ uint32_t offset() const { return index * kChunkBytes + lane() * 16; }
    // The part begins at vector `first` of the matrix.
    __device__ __forceinline__ Vectors load(const VectorRows& matrix, uint32_t first) const {
      Vectors values{};
#pragma unroll
      for (int i = 0; i < kLaneVectors; ++i) {
        const uint4* at = matrix.at(first + vector(i));
        if (has(i)) values.each[i] = __ldcg(at);
      }
      return values;
    }
    __device__ __forceinline__ void store(const VectorRows& matrix, uint32_t first,
                                          const Vectors& values) const {
#pragma unroll
      for (int i = 0; i < kLaneVectors; ++i) {
        uint4* at = matrix.at(first + vector(i));
        if (has(i)) *at = values.each[i];
      }
    }
  };

  // The same for a shard's scales, which are taken column by column.
  struct ScaleChunk {
    struct Bits {
      uint32_t each[kLaneVectors];
    };
    const SmallParams& params;
    uint32_t first_row, rows, index;

    __device__ __forceinline__ ScaleChunk(const SmallParams& params, SmallParams::Part part,
                                          uint32_t index)
        : params(params),
          first_row(params.out.per_row.quotient(part.start)),
          rows(params.out.per_row.quotient(part.count)),
          index(index) {}
    __device__ __forceinline__ uint32_t scale(int i) const {
      return index * kChunkVectors + 32 * i + lane();
    }
    __device__ __forceinline__ bool has(int i) const {
      return scale(i) < rows * params.scales_per_row;
    }
    __device__ __forceinline__ uint32_t offset() const {
      return params.data_chunks * kChunkBytes + index * kPacketRowBytes + lane() * 16;
    }
    __device__ __forceinline__ uint32_t* at(const Scales& grid, uint32_t top, int i) const {
      return reinterpret_cast<uint32_t*>(grid.at(top + scale(i) % rows, scale(i) / rows));
    }
    __device__ __forceinline__ Bits load() const {
      Bits bits{};
#pragma unroll
      for (int i = 0; i < kLaneVectors; ++i) {
        if (has(i)) bits.each[i] = __ldcg(at(params.source_scales, 0, i));
      }
      return bits;
    }
    __device__ __forceinline__ void store(const Bits& bits) const {
#pragma unroll
      for (int i = 0; i < kLaneVectors; ++i) {
        if (has(i)) *at(params.out_scales, first_row, i) = bits.each[i];
      }
    }
  };

  // In FP32. They start as -0.0, which keeps even a zero's sign.
  struct Sums {
    static constexpr int kCount = kType == Type::kFP32 ? 4 : 8;
    float each[kLaneVectors][kCount];

    __device__ __forceinline__ Sums() {
#pragma unroll
      for (int i = 0; i < kLaneVectors * kCount; ++i) each[i / kCount][i % kCount] = -0.f;
    }
    __device__ __forceinline__ void add(const Vectors& values) {
#pragma unroll
      for (int i = 0; i < kLaneVectors * kCount; ++i) {
        const uint4 bits = values.each[i / kCount];
        each[i / kCount][i % kCount] += Octet<kType>{bits.x, bits.y, bits.z, bits.w}[i % kCount];
      }
    }
    __device__ __forceinline__ Vectors rounded() const {
      Vectors values;
#pragma unroll
      for (int i = 0; i < kLaneVectors; ++i) {
        const auto bits = Octet<kType>::from([&](int j) { return each[i][j % kCount]; });
        values.each[i] = {bits.words[0], bits.words[1], bits.words[2], bits.words[3]};
      }
      return values;
    }
  };

  __device__ __forceinline__ uint32_t number() const { return counts_.y + 1; }
  __device__ __forceinline__ uint32_t first_round() const { return counts_.x + 1; }
  __device__ __forceinline__ uint32_t last_round() const {
    return first_round() + (params_.pattern == steps::Pattern::kTwoShot);
  }
  __device__ __forceinline__ Entry entry() const {
    const DeviceState& state = *peers_.state;
    if (!params_.is_call) return {state.stamp, state.identity};
    return {make_stamp(call_count(), params_.signature), params_.identity};
  }

  __device__ __forceinline__ bool is_peer(int rank) const {
    return rank < peers_.world && rank != peers_.rank;
  }
  __device__ __forceinline__ int receiver(int distance) const {
    return peers_.rank - distance + (distance > peers_.rank ? peers_.world : 0);
  }
  __device__ __forceinline__ char* on(int peer, char* own) const {
    return own + params_.heap_distances[peer];
  }
  // A half has a slot for each sender but the reader, in rank order.
  __device__ __forceinline__ char* inbox(int slot, uint32_t round) const {
    return params_.mailbox->halves[round % 2] + slot * params_.slot_bytes;
  }
  __device__ __forceinline__ char* outbox(int peer, uint32_t round) const {
    return on(peer, inbox(peers_.rank - (peers_.rank > peer), round));
  }

  __device__ __forceinline__ void broadcast(const Chunk& chunk, const Vectors& values,
                                            uint32_t round) const {
#pragma unroll 1
    for (int distance = 1; distance < peers_.world && chunk.has(0); ++distance) {
      values.send(outbox(receiver(distance), round) + chunk.offset(), round);
    }
  }

  __device__ __forceinline__ void send_scales(uint32_t index) const {
    const ScaleChunk chunk(params_, params_.parts[peers_.rank], index);
    const auto bits = chunk.load();
#pragma unroll 1
    for (int distance = 1; distance < peers_.world && chunk.has(0); ++distance) {
      store_packet(outbox(receiver(distance), first_round()) + chunk.offset(), bits.each[0],
                   bits.each[1], bits.each[2], first_round());
    }
    chunk.store(bits);
  }

  __device__ __forceinline__ Vectors load_bias(const Chunk& chunk) const {
    Vectors bias{};
#pragma unroll
    for (int i = 0; i < kLaneVectors; ++i) {
      const uint32_t col = params_.out.per_row.remainder(chunk.start + chunk.vector(i));
      if (chunk.has(i)) bias.each[i] = __ldcg(reinterpret_cast<const uint4*>(params_.bias) + col);
    }
    return bias;
  }

  // Looks until all lanes have their packets. False if the patience runs out first.
  template <typename Look>
  __device__ __forceinline__ bool await(Look look) const {
    for (uint64_t start = 0; !__all_sync(~0u, look());) {
      const uint64_t now = cuda::ptx::get_sreg_globaltimer();
      if (!start) start = now;
      if (__any_sync(~0u, now - start > params_.patience_ns)) return false;
    }
    return true;
  }

  const SmallParams& params_;
  const Peers& peers_;
  const uint2 counts_;
  const uint32_t calls_, in_call_, failed_;
};

}  // namespace fp8overlap
