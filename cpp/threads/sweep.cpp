#include "threads/sweep.h"

#include <thread>
#include <utility>

namespace runtime {
namespace {

constexpr int kMinStepsLeft = 3;  // to repay the wait for the step in hand

}  // namespace

void Sweep::reset(int lanes, int steps, int tasks) {
  if (std::cmp_not_equal(lanes, lanes_.size())) lanes_ = std::vector<Lane>(lanes);
  for (Lane& lane : lanes_) lane.progress = Progress{};
  steps_ = steps;
  tasks_to_begin_ = tasks;
}

void Sweep::begin(int lane, Progress progress) {
  lanes_[lane].progress = progress;
  --tasks_to_begin_;
}

// This also says that the step before has ended.
Sweep::Progress Sweep::claim(int lane) {
  std::atomic<Progress>& progress = lanes_[lane].progress;
  Progress now = progress;
  while (!progress.compare_exchange_weak(now, {now.step + 1, now.end})) {
  }
  return now;
}

std::optional<int> Sweep::take_over() {
  while (tasks_to_begin_ == 0) {  // a whole task is cheaper
    int slowest = 0;
    Progress seen;
    int64_t most_left = 0;
    for (int lane = 0; std::cmp_less(lane, lanes_.size()); ++lane) {
      const Progress now = lanes_[lane].progress;
      const int64_t left = int64_t{now.end - lane} * (steps_ - now.step);
      if (now.end - lane < 2 || steps_ - now.step < kMinStepsLeft || left <= most_left) continue;
      slowest = lane, seen = now, most_left = left;
    }
    if (most_left == 0) break;
    const int middle = seen.end - (seen.end - slowest) / 2;
    std::atomic<Progress>& progress = lanes_[slowest].progress;
    if (Progress expected = seen; !progress.compare_exchange_strong(expected, {seen.step, middle}))
      continue;
    while (progress.load().step == seen.step) std::this_thread::yield();
    lanes_[middle].progress = seen;
    return middle;
  }
  return std::nullopt;
}

}  // namespace runtime
