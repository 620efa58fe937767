#include "host/control.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "host/watchdog.h"

namespace fp8overlap {
namespace {

constexpr int kYields = 200;
constexpr int kNaps = 300;
constexpr int kNapMicroseconds = 100;

template <size_t kSize>
void write_text(char (&target)[kSize], std::string_view source) {
  const size_t length = std::min(source.size(), kSize - 1);
  std::memcpy(target, source.data(), length);
  target[length] = 0;
}

template <size_t kSize>
std::string read_text(const char (&source)[kSize]) {
  return {source, strnlen(source, kSize)};
}

uint64_t hash_in(uint64_t stamp) { return stamp & kSignatureMask & ~kRefusalMask; }

CallName& name_slot(RankStatus& status, uint64_t hash) {
  return status.names[(hash >> 8) % kNumCallNames];
}

}  // namespace

Control::Control(int fd, int rank, int world, double timeout_s, int device)
    : rank(rank), world(world), timeout_s(timeout_s), mapping_(fd, sizeof(Page), device) {
  release(page().one, 1);
  for (int sender = 0; sender < world; ++sender) release(inbox(rank, sender).acknowledged, 1);
}

Control::~Control() = default;

void Control::watch(const std::map<int, int>& sockets) {
  watchdog_ = std::make_unique<Watchdog>(*this, sockets);
}

void Control::close() {
  watchdog_.reset();
  mapping_.unpin();
}

uint64_t Control::issue(uint64_t hash, std::string_view name, uint32_t identity) {
  RankStatus& mine = status(rank);
  identity_ = identity;
  hash = hash_in(hash);
  if (CallName& slot = name_slot(mine, hash); slot.hash != hash) {
    write_text(slot.text, name);
    release(slot.hash, hash);
  }
  const uint64_t signature = hash | (mine.refusals & kRefusalMask);
  release(signature_, signature);
  release(mine.issued, mine.issued + 1);
  return signature;
}

void Control::announce(uint64_t signature) {
  release(status(rank).begun, make_stamp(completed() + 1, signature));
}

void Control::refuse(std::string_view note) {
  RankStatus& mine = status(rank);
  write_text(mine.refusal, note);
  release(mine.refused_at, mine.issued);
  release(mine.refusals, mine.refusals + 1);
}

void Control::leave(std::string_view note) {
  write_text(status(rank).departure, note);
  release(status(rank).left, 1);
}

void Control::fail(Cause cause, int culprit, std::string_view note) {
  Page& shared = page();
  if (failed()) return;
  if (!__atomic_exchange_n(&shared.claimed, 1, __ATOMIC_ACQ_REL)) {
    shared.cause = cause;
    shared.culprit = culprit;
    write_text(shared.note, note);
    release(shared.recorded, 1);
  }
  // Another rank may be filling in the record. It has a moment; it may also have been killed.
  for (int nap = 0; nap < kNaps && !acquire(shared.recorded); ++nap) usleep(kNapMicroseconds);
  release(shared.failed, cause);
}

bool Control::await(const uint32_t& flag) const {
  for (int round = 0; round < kYields + kNaps; ++round) {
    const bool up = acquire(flag);
    if (failed()) return false;  // A failed buffer's flags are all up, and mean nothing.
    if (up) return true;
    round < kYields ? sched_yield() : usleep(kNapMicroseconds);
  }
  return false;
}

bool Control::begin() {
  if (failed()) return false;
  announce(signature_);  // First, or no watchdog would see this rank wait for the acknowledgements.
  for (int peer = 0; peer < world; ++peer) {
    if (peer != rank && !await(inbox(rank, peer).acknowledged)) return false;
  }
  release(status(rank).identity, identity_);
  for (int peer = 0; peer < world; ++peer) {
    release(inbox(rank, peer).acknowledged, 0);
    release(inbox(peer, rank).identity, identity_);
    release(inbox(peer, rank).stamp, status(rank).begun);
  }
  return true;
}

bool Control::wait(int sender, int channel) {
  if (!await(inbox(rank, sender).ready[channel])) return false;
  const Inbox& theirs = inbox(rank, sender);
  const bool same_call = acquire(theirs.stamp) == status(rank).begun;
  if (same_call && !are_other_layers(identity_, acquire(theirs.identity))) return true;
  fail(Cause::kMismatch, sender);
  return false;
}

bool Control::finish() {
  if (failed()) return false;
  release(status(rank).finished, count_in(status(rank).begun));
  for (int peer = 0; peer < world; ++peer) {
    for (uint32_t& flag : inbox(rank, peer).ready) release(flag, 0);
    release(inbox(peer, rank).acknowledged, 1);
  }
  return true;
}

std::pair<Cause, int> Control::failure() const {
  if (acquire(page().recorded)) return {page().cause, page().culprit};
  return {static_cast<Cause>(acquire(page().failed)), -1};
}

int Control::dissenter() const {
  for (int a = 0; a < world; ++a) {
    for (int b = a + 1; b < world; ++b) {
      const uint64_t first = acquire(status(a).begun), second = acquire(status(b).begun);
      if (count_in(first) == count_in(second) && first != second) return b;
    }
  }
  return -1;
}

int Control::refuser() const {
  for (int a = 0; a < world; ++a) {
    for (int b = 0; b < world; ++b) {
      const uint64_t first = acquire(status(a).begun), second = acquire(status(b).begun);
      const auto lead = static_cast<int8_t>((first & kRefusalMask) - (second & kRefusalMask));
      if (count_in(first) == count_in(second) && lead > 0) return a;
    }
  }
  return -1;
}

int Control::straggler() const {
  const auto begun = [&](int of) { return count_in(acquire(status(of).begun)); };
  int last = 0;
  for (int other = 1; other < world; ++other) {
    if (is_ahead(begun(last), begun(other))) last = other;
  }
  const auto stuck = [&](int of) {
    return begun(of) == begun(last) && acquire(status(of).finished) != begun(of);
  };
  // Of the ranks that are still in the oldest call, blame the one that has sent the least.
  int culprit = last, most = -1;
  for (int sender = 0; sender < world; ++sender) {
    if (!stuck(sender)) continue;
    int missing = 0;
    for (int reader = 0; reader < world; ++reader) {
      if (reader == sender || !stuck(reader)) continue;
      for (const uint32_t& flag : inbox(reader, sender).ready) missing += !acquire(flag);
      missing += acquire(inbox(reader, sender).overdue);
    }
    if (missing >= most) culprit = missing > most ? sender : -1, most = missing;
  }
  return culprit;
}

std::string Control::name_of(int of, uint64_t stamp) const {
  const CallName& slot = name_slot(status(of), hash_in(stamp));
  return acquire(slot.hash) == hash_in(stamp) ? read_text(slot.text) : "";
}

std::string Control::call_of(int of) const { return name_of(of, acquire(status(of).begun)); }

std::string Control::issued_call() const { return name_of(rank, acquire(signature_)); }

std::string Control::failure_note() const {
  return acquire(page().recorded) ? read_text(page().note) : "";
}

std::string Control::note_of(int of, Cause cause) const {
  if (cause == Cause::kRefused) return read_text(status(of).refusal);
  return of >= 0 && of < world && acquire(status(of).left) ? read_text(status(of).departure) : "";
}

}  // namespace fp8overlap
