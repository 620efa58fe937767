#include "cuda/tuning.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>

#include "cuda/runtime.h"

namespace fp8overlap {
namespace {

constexpr size_t kMaxBuckets = 4096;  // Later ones take cuBLASLt's favourite.
constexpr double kLeastFlops = 1e9;   // Below this a timing shows launches, not the algorithm.
constexpr double kFlopsPerTiming = 4e11;
constexpr int kRounds = 5;
constexpr float kRequiredGain = 0.99f;

std::mutex mutex;
std::map<std::vector<int64_t>, Algorithm::Config> winners;
std::atomic<int64_t> measured;

double flops_of(const MatmulProblem& problem) {
  return 2.0 * std::max<int64_t>(problem.x.rows, kBlock) * problem.x.cols * problem.weight.rows;
}

int64_t next_power_of_two(int64_t value) {
  int64_t power = 1;
  while (power < value) power *= 2;
  return power;
}

}  // namespace

Tuning::Tuning(Matmul& matmul, bool tokens_inner) : matmul_(matmul) {
  MatmulProblem bucket = matmul.problem;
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

const Algorithm* Tuning::choice() const {
  const auto& candidates = matmul_.candidates;
  const Algorithm* favourite = &candidates.front();
  if (candidates.size() == 1 || flops_of(matmul_.problem) < kLeastFlops) return favourite;
  const std::lock_guard lock(mutex);
  const auto known = winners.find(bucket_);
  if (known == winners.end()) return winners.size() < kMaxBuckets ? nullptr : favourite;
  // The winner may have been timed on another token count, and may not be on offer for this one.
  const auto found = std::find_if(candidates.begin(), candidates.end(),
                                  [&](const auto& each) { return each.config == known->second; });
  return found == candidates.end() ? favourite : &*found;
}

void Tuning::measure(const MatmulPointers& pointers, cudaStream_t stream) const {
  const auto& candidates = matmul_.candidates;
  const int repeats = std::clamp<int>(kFlopsPerTiming / flops_of(matmul_.problem), 1, 10);
  // The rounds interleave the candidates, since the GPU slows down as it heats up.
  std::deque<Event> marks;
  for (int round = 0; round < kRounds; ++round) {
    for (const Algorithm& candidate : candidates) {
      matmul_.run("tuning", candidate, pointers, stream);
      marks.emplace_back(cudaEventDefault).record(stream);
      for (int i = 0; i < repeats; ++i) matmul_.run("tuning", candidate, pointers, stream);
      marks.emplace_back(cudaEventDefault).record(stream);
    }
  }
  check(cudaEventSynchronize(marks.back()), "timing cuBLASLt's algorithms");

  std::vector<float> medians;
  for (size_t index = 0; index < candidates.size(); ++index) {
    std::array<float, kRounds> times;
    for (int round = 0; round < kRounds; ++round) {
      const size_t start = 2 * (round * candidates.size() + index);
      check(cudaEventElapsedTime(&times[round], marks[start], marks[start + 1]),
            "reading a timing");
    }
    std::sort(times.begin(), times.end());
    medians.push_back(times[kRounds / 2] * (index ? 1 : kRequiredGain));
  }
  settle(candidates[std::min_element(medians.begin(), medians.end()) - medians.begin()]);
  ++measured;
}

void Tuning::skip() const { settle(matmul_.candidates.front()); }

void Tuning::settle(const Algorithm& winner) const {
  const std::lock_guard lock(mutex);
  winners.emplace(bucket_, winner.config);
}

int64_t Tuning::num_measured() { return measured; }

}  // namespace fp8overlap
