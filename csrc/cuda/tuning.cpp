#include "cuda/tuning.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>
#include <numeric>

#include "cuda/runtime.h"
#include "kernels/gemm_helpers.h"

namespace fp8overlap {
namespace {

constexpr size_t kMaxBuckets = 4096;  // Later ones take the favourite.
constexpr double kLeastFlops = 4e8;   // Below this there is too little to gain.
constexpr double kFlopsPerTiming = 4e11;
constexpr int kRounds = 5;
constexpr int kHostUs = 15;  // What it may take to queue a GEMM.
// After one round: the first candidates may have had a cooler GPU.
constexpr float kStillInTheRace = 1.15f;
constexpr float kRequiredGain = 0.99f;

std::mutex mutex;
std::map<std::vector<int64_t>, Algorithm::Config> winners;
std::atomic<int64_t> measured;

int64_t next_power_of_two(int64_t value) {
  int64_t power = 1;
  while (power < value) power *= 2;
  return power;
}

}  // namespace

Tuning::Tuning(const MatmulProblem& problem, bool tokens_inner,
               std::vector<Algorithm::Config> candidates)
    : candidates_(std::move(candidates)),
      flops_(2.0 * std::max<int64_t>(problem.x.rows, kBlock) * problem.x.cols *
             problem.weight.rows) {
  MatmulProblem bucket = problem;
  for (Matrix* matrix : {&bucket.x, &bucket.weight, &bucket.out}) {
    matrix->col_stride = matrix->column_major();
    matrix->row_stride = 0;
  }
  bucket.workspace_bytes = 0;  // The same GEMM gets the same algorithm in every operation.
  if (tokens_inner) {
    bucket.x.cols = bucket.weight.cols = next_power_of_two(bucket.x.cols);
  } else {
    bucket.x.rows = bucket.out.rows = next_power_of_two(bucket.x.rows);
  }
  bucket_ = bucket.key();
}

std::optional<size_t> Tuning::choice() const {
  if (candidates_.size() == 1 || flops_ < kLeastFlops) return 0;
  const std::lock_guard lock(mutex);
  const auto known = winners.find(bucket_);
  if (known == winners.end()) return winners.size() < kMaxBuckets ? std::nullopt : std::optional(0);
  // The winner may have been timed on another token count, and may not be on offer for this one.
  const auto found = std::find(candidates_.begin(), candidates_.end(), known->second);
  return found == candidates_.end() ? 0 : found - candidates_.begin();
}

void Tuning::measure(const std::function<void(size_t)>& run, cudaStream_t stream) const {
  const int repeats = std::clamp<int>(kFlopsPerTiming / flops_, 1, 10);
  std::vector<size_t> field(candidates_.size());
  std::iota(field.begin(), field.end(), 0);
  std::vector<std::vector<float>> times(field.size());
  // Rounds interleave the candidates, since the GPU slows down as it heats up.
  const auto time_rounds = [&](int rounds, bool warms_up) {
    std::deque<Event> marks;
    for (int round = 0; round < rounds; ++round) {
      for (size_t index : field) {
        launch_pause(kHostUs * (repeats + 1), stream);  // Or a small GEMM's time is its launch's.
        if (warms_up) run(index);
        marks.emplace_back(cudaEventDefault).record(stream);
        for (int i = 0; i < repeats; ++i) run(index);
        marks.emplace_back(cudaEventDefault).record(stream);
      }
    }
    check(cudaEventSynchronize(marks.back()), "timing a GEMM's candidates");
    for (size_t i = 0; i < marks.size(); i += 2) {
      float& ms = times[field[i / 2 % field.size()]].emplace_back();
      check(cudaEventElapsedTime(&ms, marks[i], marks[i + 1]), "reading a timing");
    }
  };
  const auto median = [&](size_t index) {
    std::sort(times[index].begin(), times[index].end());
    return times[index][times[index].size() / 2] * (index ? 1 : kRequiredGain);
  };
  const auto fastest = [&] {
    return *std::min_element(field.begin(), field.end(),
                             [&](size_t a, size_t b) { return median(a) < median(b); });
  };

  time_rounds(1, true);
  const float limit = median(fastest()) * kStillInTheRace;
  field.erase(std::remove_if(field.begin(), field.end(),
                             [&](size_t index) { return median(index) > limit; }),
              field.end());
  if (field.size() > 1) time_rounds(kRounds - 1, repeats > 1);
  settle(fastest());
  ++measured;
}

void Tuning::settle(size_t winner) const {
  const std::lock_guard lock(mutex);
  winners.emplace(bucket_, candidates_[winner]);
}

int64_t Tuning::num_measured() { return measured; }

}  // namespace fp8overlap
