#include "cuda/replays.h"

#include <algorithm>
#include <list>
#include <mutex>
#include <unordered_map>

#include "host/hash.h"

namespace fp8overlap::replays {
namespace {

// How many steps all graphs together may have. A graph counts as kLeastSteps at least. On an
// H100 a step takes about 5 KB of the GPU's memory and 6 KB of the host's, and a graph no less than
// 130 and 90 KB.
constexpr int64_t kMaxSteps = 32768, kLeastSteps = 32;
// A key gets its graph in this call.
constexpr int kRecordedCall = 3;
constexpr size_t kMaxCandidates = 16384;

// The budget's unit is the time to queue one step, about 3 us. A replay earns its steps. A queued
// call earns a small share of them, so that a spent budget comes back.
constexpr double kMaxBudget = 40000, kShareOfQueued = 1.0 / 32;
constexpr double kCostOfStep = 3, kCostOfGraph = 100;

struct Entry {
  Key key;
  Graph graph;
  int64_t num_steps;
  const void* owner;
  int64_t last_call;
};

// A key without a graph.
struct Candidate {
  int64_t first_call = 0;
  int num_calls = 0;
};

struct Table {
  // The most recently used first.
  std::list<Entry> entries;
  // Both go by the key's hash.
  std::unordered_map<uint64_t, std::list<Entry>::iterator> by_hash;
  std::unordered_map<uint64_t, Candidate> candidates;
  int64_t num_calls = 0;
  double budget = kMaxBudget;
  Counts counts{0, 0, 0, 0, kMaxSteps};

  bool has_room(int64_t num_steps) const { return counts.kept_steps + num_steps <= kMaxSteps; }

  // Moves an entry to `dropped`, which the caller destroys after it has released the mutex.
  void drop(std::list<Entry>::iterator entry, std::list<Entry>& dropped) {
    counts.kept_steps -= entry->num_steps;
    by_hash.erase(hash_of(entry->key));
    dropped.splice(dropped.end(), entries, entry);
  }
};

std::mutex mutex;
Table& table = *new Table;  // It is never destroyed, since CUDA may be gone at exit.

}  // namespace

Found find(const Key& key, int64_t num_steps) {
  const uint64_t hash = hash_of(key);
  const std::lock_guard lock(mutex);
  const int64_t call = ++table.num_calls;
  const auto found = table.by_hash.find(hash);
  const bool replays = found != table.by_hash.end() && found->second->key == key;
  table.budget = std::min(kMaxBudget, table.budget + num_steps * (replays ? 1 : kShareOfQueued));
  if (replays) {
    table.entries.splice(table.entries.begin(), table.entries, found->second);
    table.entries.front().last_call = call;
    ++table.counts.replayed;
    return {table.entries.front().graph};
  }

  if (table.candidates.size() == kMaxCandidates) table.candidates.clear();
  Candidate& candidate = table.candidates.try_emplace(hash, Candidate{call}).first->second;
  if (++candidate.num_calls < kRecordedCall) return {};
  // A full table gives up only a graph that was idle while this key repeated. So a training step
  // with too many calls keeps the graphs that it has, and queues the other calls.
  const bool fits =
      table.has_room(std::max(num_steps, kLeastSteps)) ||
      (num_steps <= kMaxSteps && table.entries.back().last_call < candidate.first_call);
  if (fits && table.budget < 0) return {};
  table.candidates.erase(hash);
  if (fits) table.budget -= kCostOfGraph + kCostOfStep * num_steps;
  return {nullptr, fits};
}

void keep(Key key, Graph graph, int64_t num_steps, const void* owner) {
  const uint64_t hash = hash_of(key);
  num_steps = std::max(num_steps, kLeastSteps);
  std::list<Entry> dropped;
  const std::lock_guard lock(mutex);
  ++(graph ? table.counts.recorded : table.counts.failed);
  if (!graph || table.by_hash.count(hash)) return;
  while (!table.has_room(num_steps)) table.drop(std::prev(table.entries.end()), dropped);
  table.entries.push_front({std::move(key), std::move(graph), num_steps, owner, table.num_calls});
  table.by_hash[hash] = table.entries.begin();
  table.counts.kept_steps += num_steps;
}

void forget(const void* owner) {
  std::list<Entry> dropped;
  const std::lock_guard lock(mutex);
  for (auto entry = table.entries.begin(); entry != table.entries.end();) {
    if (const auto each = entry++; each->owner == owner) table.drop(each, dropped);
  }
}

void clear() {
  Table old;
  const std::lock_guard lock(mutex);
  std::swap(old, table);
}

Counts counts() {
  const std::lock_guard lock(mutex);
  return table.counts;
}

}  // namespace fp8overlap::replays
