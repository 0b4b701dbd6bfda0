#pragma once

#include <algorithm>

#include "base/arithmetic.h"

namespace runtime {

// Cuts a row of equal units into tasks for Worker::share. Every worker's own tasks hold as many
// units. They begin long, so that memory is read in long runs, and halve towards the end, which is
// where others steal.
class Taper {
 public:
  struct Range {
    int first;
    int end;
  };

  Taper() = default;
  Taper(int units, int workers, int shortest, int longest)
      : units_(units),
        workers_(std::clamp(units, 1, workers)),
        shortest_(std::min(shortest, longest)),
        longest_(longest) {
    while (held_by_last(tasks_each_) < ceil_div(units, workers_)) ++tasks_each_;
  }

  int tasks() const { return workers_ * tasks_each_; }
  // A worker's first may be empty, as is any past the last.
  Range operator[](int task) const {
    const int worker = task / tasks_each_;
    const int left = tasks_each_ - task % tasks_each_;
    const auto before_last = [&](int tasks) {
      return std::max(edge(worker), edge(worker + 1) - held_by_last(tasks));
    };
    return {before_last(left), before_last(left - 1)};
  }

 private:
  int edge(int worker) const {
    return static_cast<int>(int64_t{units_} * std::min(worker, workers_) / workers_);
  }
  // The units in so many of a worker's last tasks.
  int held_by_last(int tasks) const {
    int held = 0;
    for (; tasks > 0 && held < longest_; --tasks) held += std::max(held, shortest_);
    return held + tasks * longest_;
  }

  int units_ = 0;
  int workers_ = 1;
  int shortest_ = 1;
  int longest_ = 1;
  int tasks_each_ = 0;
};

}  // namespace runtime
