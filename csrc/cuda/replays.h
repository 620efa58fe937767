// The CUDA graphs of calls that repeat. Launching one takes the host far less time than queueing
// the call's steps does.
//
// A graph freezes every argument of its kernels and copies, so it serves only calls with the same
// key, which lists all of those that can vary. Recording a graph takes as long as many calls. So it
// waits until the key has repeated, and it is paid from a budget that replays fill: a program whose
// keys do not last loses little. One table of bounded size serves the whole process.
#pragma once

#include <memory>
#include <vector>

#include "cuda/runtime.h"

namespace fp8overlap::replays {

using Key = std::vector<uint64_t>;
using Graph = std::shared_ptr<std::remove_pointer_t<cudaGraphExec_t>>;

struct Found {
  Graph graph;
  // Without a graph: whether the caller should record one, and hand it to `keep`.
  bool wants_graph = false;
};

// Every call that could be replayed asks once.
Found find(const Key& key, int64_t num_steps);
// `graph` is null if it could not be recorded. `owner` is the Link whose memory it uses, or null.
void keep(Key key, Graph graph, int64_t num_steps, const void* owner);
// Drops an owner's graphs. Those that have been launched still run to their end.
void forget(const void* owner);
// Returns to the state of a new process.
void clear();

struct Counts {
  int64_t replayed, recorded, failed, kept_steps, max_kept_steps;
};
Counts counts();

}  // namespace fp8overlap::replays
