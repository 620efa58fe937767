#include "host/watchdog.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>

namespace fp8overlap {
namespace {

constexpr int kTickMs = 25;
constexpr int kFailedTickMs = 1;
// How long a call may stand still after a peer has gone that had done its part, as far as we know.
constexpr double kGraceS = 2.5;
// The most that one tick counts. A longer one means that the process was stopped, as when a
// scheduler suspends the job, and that is no peer's fault.
constexpr double kMaxTickS = 0.5;

}  // namespace

Watchdog::Watchdog(Control& control, const std::map<int, int>& sockets)
    : control_(control),
      sockets_(sockets),
      wake_fd_(eventfd(0, EFD_CLOEXEC)),
      pid_(getpid()),
      thread_(std::make_unique<std::thread>([this] { run(); })) {}

Watchdog::~Watchdog() {
  if (getpid() == pid_) {
    stopping_ = true;
    eventfd_write(wake_fd_, 1);
    thread_->join();
  } else {
    static_cast<void>(thread_.release());  // A forked child has no such thread.
  }
  close(wake_fd_);
}

void Watchdog::run() {
  while (!stopping_) {
    if (control_.failed()) {
      raise_all_flags();
    } else {
      inspect();
    }
    listen(control_.failed() ? kFailedTickMs : kTickMs);
  }
  release(control_.status(control_.rank).awake_ns, 0);
}

void Watchdog::listen(int wait_ms) {
  std::vector<pollfd> fds{{wake_fd_, POLLIN, 0}};
  for (const auto& [peer, fd] : sockets_) {
    fds.push_back({hung_up_.count(peer) ? -1 : fd, POLLRDHUP, 0});
  }
  poll(fds.data(), fds.size(), wait_ms);
  auto result = fds.begin();
  for (const auto& [peer, fd] : sockets_) {
    if ((++result)->revents) hung_up_.insert(peer);
  }
}

// Advances this rank's clock, and returns by how many seconds.
double Watchdog::tick() {
  const Clock::time_point now = Clock::now();
  const std::chrono::duration<double> passed = now - std::exchange(inspected_, now);
  const double tick_s = std::min(passed.count(), kMaxTickS);
  uint64_t& awake_ns = control_.status(control_.rank).awake_ns;
  release(awake_ns, awake_ns + static_cast<uint64_t>(tick_s * 1e9));
  return tick_s;
}

// Zero while no rank is in a call or waits for another to begin one.
double Watchdog::seconds_without_progress() {
  std::vector<uint64_t> progress;
  bool idle = true;
  for (int rank = 0; rank < control_.world; ++rank) {
    const RankStatus& status = control_.status(rank);
    progress.insert(progress.end(), {acquire(status.finished), count_in(acquire(status.begun))});
    idle &= progress.back() == progress.front() && progress[2 * rank] == progress.front();
  }
  const double tick_s = tick();
  still_s_ = idle || progress != progress_ ? 0 : still_s_ + tick_s;
  progress_ = std::move(progress);
  return still_s_;
}

void Watchdog::inspect() {
  const double still_s = seconds_without_progress();
  // A fault in this call is no reason to fail a slower rank's previous one.
  const bool patient = still_s < kGraceS / 2 && has_peer_in_previous_call();
  for (int peer = 0; peer < control_.world && !patient; ++peer) {
    if (peer != control_.rank) inspect_peer(peer);
  }
  const bool in_call = control_.in_call();
  for (int peer : hung_up_) {
    const bool left_in_order = acquire(control_.status(peer).left);
    if (in_call && still_s > kGraceS && !left_in_order) fail(Cause::kGone, peer);
  }
  // A rank that is in the call can name it, so it goes first.
  if (still_s > control_.timeout_s + (in_call ? 0 : kGraceS)) {
    fail(Cause::kStalled, control_.world > 1 ? control_.straggler() : -1);
  }
}

bool Watchdog::has_peer_in_previous_call() const {
  const uint16_t previous = count_in(acquire(control_.status(control_.rank).begun)) - 1;
  for (int peer = 0; peer < control_.world; ++peer) {
    const bool behind = is_ahead(previous, acquire(control_.status(peer).finished));
    if (behind && !hung_up_.count(peer)) return true;
  }
  return false;
}

void Watchdog::fail(Cause cause, int culprit) {
  control_.fail(cause, culprit, control_.call_of(control_.rank));
}

void Watchdog::inspect_peer(int peer) {
  const RankStatus &mine = control_.status(control_.rank), &theirs = control_.status(peer);
  // The order of these reads keeps a rank that is only ahead from being blamed.
  const bool gone = hung_up_.count(peer) || acquire(theirs.left);
  const uint32_t issued = acquire(mine.issued), refusals = acquire(mine.refusals);
  const bool refused_more = static_cast<int32_t>(acquire(theirs.refusals) - refusals) > 0;
  const uint64_t stamp = acquire(mine.begun), their_stamp = acquire(theirs.begun);
  if (refused_more && static_cast<int32_t>(issued - acquire(theirs.refused_at)) > 0) {
    control_.fail(Cause::kRefused, peer, control_.issued_call());
  } else if (count_in(stamp) == count_in(their_stamp) && stamp != their_stamp) {
    fail(Cause::kMismatch, peer);
  } else if (gone && is_ahead(count_in(stamp), acquire(theirs.finished))) {
    fail(Cause::kGone, peer);
  }
}

// Queued calls lower flags again, so this repeats until the buffer closes.
void Watchdog::raise_all_flags() {
  for (int sender = 0; sender < control_.world; ++sender) {
    Inbox& inbox = control_.inbox(control_.rank, sender);
    release(inbox.acknowledged, 1);
    for (uint32_t& flag : inbox.ready) release(flag, 1);
  }
}

}  // namespace fp8overlap
