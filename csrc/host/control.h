// One rank's view of the control page: the protocol for CPU ranks, and the failure record.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "host/mapping.h"
#include "host/page.h"

namespace fp8overlap {

template <typename T>
T acquire(const T& word) {
  return __atomic_load_n(&word, __ATOMIC_ACQUIRE);
}
template <typename T, typename U>
void release(T& word, U value) {
  __atomic_store_n(&word, static_cast<T>(value), __ATOMIC_RELEASE);
}

// Compares counts of calls, which wrap around.
inline bool is_ahead(uint16_t count, uint32_t other) {
  return static_cast<int16_t>(count - other) > 0;
}

class Watchdog;

class Control {
 public:
  Control(int fd, int rank, int world, double timeout_s, int device);
  ~Control();

  Page& page() const { return *static_cast<Page*>(mapping_.data()); }
  RankStatus& status(int of) const { return page().ranks[of]; }
  Inbox& inbox(int reader, int sender) const { return page().inboxes[reader][sender]; }

  // Starts the watchdog. `sockets` has one connection to each peer.
  void watch(const std::map<int, int>& sockets);
  // Stops the watchdog and unpins the page, which stays readable.
  void close();

  // Counts a call, and returns its signature. `name` is kept for error messages.
  uint64_t issue(uint64_t hash, std::string_view name, uint32_t identity);
  uint64_t signature() const { return signature_; }
  uint32_t identity() const { return identity_; }
  // Shows the next call to the peers' watchdogs ahead of its Begin. The rank must be idle.
  void announce(uint64_t signature);
  void refuse(std::string_view note);
  void leave(std::string_view note);
  // `note` is the whole message for kRaised, and otherwise the call that was hit, if known.
  void fail(Cause cause, int culprit, std::string_view note = {});
  bool failed() const { return acquire(page().failed) != 0; }
  // The count of this rank's calls that have run to their end.
  uint32_t completed() const { return acquire(status(rank).finished); }
  // Whether every call that was issued has run to its end. Graph replays are not issued.
  bool completed_all() const { return static_cast<uint16_t>(status(rank).issued) == completed(); }
  bool in_call() const { return count_in(acquire(status(rank).begun)) != completed(); }

  // The steps of a CPU rank. The first two return false if the buffer has failed, and after a
  // short while in any case, so that the caller can handle signals.
  bool begin();
  bool wait(int sender, int channel);
  void signal(int peer, int channel) { release(inbox(peer, rank).ready[channel], 1); }
  bool finish();

  // For error messages. Ranks are negative if there is none to name.
  std::pair<Cause, int> failure() const;
  int dissenter() const;
  int refuser() const;
  int straggler() const;
  std::string call_of(int of) const;
  std::string issued_call() const;
  std::string failure_note() const;
  std::string note_of(int of, Cause cause) const;

  const int rank;
  const int world;
  std::atomic<double> timeout_s;

 private:
  bool await(const uint32_t& flag) const;
  std::string name_of(int of, uint64_t stamp) const;

  HostMapping mapping_;
  uint64_t signature_ = 0;
  uint32_t identity_ = 0;
  std::unique_ptr<Watchdog> watchdog_;
};

}  // namespace fp8overlap
