#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/arithmetic.h"
#include "ops/step.h"

namespace runtime {

// Parallel work in stages. A stage's tasks are independent, and all end before the next begins.
// No result depends on how the work is cut into tasks.
class Op {
 public:
  virtual ~Op() = default;

  virtual int stages() const { return 1; }
  // For each worker; aligned to a cache line.
  virtual size_t scratch_bytes() const { return 0; }

  // Runs before the workers wake, and is the only part that may throw or allocate.
  virtual void prepare(const Step& step, int workers) = 0;
  // Every worker asks as the stage begins, and must get the same answer.
  virtual int tasks(int stage) const = 0;
  virtual void run(const Step& step, int stage, int task, uint8_t* scratch) = 0;
};

// Of jobs in the order of their `first_task`s, the one that has a stage's task.
template <class Job>
const Job& job_of(const std::vector<Job>& jobs, int stage, int task) {
  const auto has_begun = [&](const Job& job) { return job.first_task[stage] <= task; };
  return *(std::ranges::partition_point(jobs, has_begun) - 1);
}

// Cuts a worker's scratch at cache lines. Without any, it only counts the bytes.
class ScratchLayout {
 public:
  explicit ScratchLayout(uint8_t* start) : start_(start) {}

  size_t bytes() const { return bytes_; }
  template <class T>
  T* take(size_t count) {
    T* piece = start_ == nullptr ? nullptr : reinterpret_cast<T*>(start_ + bytes_);
    bytes_ += round_up(count * sizeof(T), size_t{64});
    return piece;
  }

 private:
  uint8_t* start_;
  size_t bytes_ = 0;
};

// An op that treats each row alone.
class RowOp : public Op {
 public:
  void prepare(const Step& step, int /*workers*/) final { rows_ = checked_rows(step); }
  int tasks(int /*stage*/) const final { return ceil_div(rows_, kRowsPerTask); }
  void run(const Step& step, int /*stage*/, int task, uint8_t* scratch) final {
    const int end = std::min(rows_, (task + 1) * kRowsPerTask);
    for (int row = task * kRowsPerTask; row < end; ++row)
      run_row(step, row, reinterpret_cast<float*>(scratch));
  }

 protected:
  virtual int checked_rows(const Step& step) const = 0;
  virtual void run_row(const Step& step, int row, float* scratch) = 0;

 private:
  static constexpr int kRowsPerTask = 4;
  int rows_ = 0;
};

}  // namespace runtime
