// A thread that notices a peer's death, stall, refusal or disagreement, and then releases every
// wait. It touches only the control page and sockets: no Python lock, and no call into the driver,
// either of which a blocked thread may hold.
#pragma once

#include <atomic>
#include <chrono>
#include <map>
#include <memory>
#include <set>
#include <thread>
#include <vector>

#include "host/control.h"

namespace fp8overlap {

class Watchdog {
 public:
  Watchdog(Control& control, const std::map<int, int>& sockets);
  ~Watchdog();

 private:
  using Clock = std::chrono::steady_clock;

  void run();
  void listen(int wait_ms);
  double tick();
  double seconds_without_progress();
  void inspect();
  bool has_peer_in_previous_call() const;
  void inspect_peer(int peer);
  void fail(Cause cause, int culprit);
  void raise_all_flags();

  Control& control_;
  std::map<int, int> sockets_;
  std::set<int> hung_up_;
  std::vector<uint64_t> progress_;
  Clock::time_point inspected_ = Clock::now();
  double still_s_ = 0;
  std::atomic<bool> stopping_ = false;
  int wake_fd_;
  int pid_;
  std::unique_ptr<std::thread> thread_;
};

}  // namespace fp8overlap
