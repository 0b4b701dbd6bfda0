#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/arithmetic.h"
#include "base/read_ahead.h"
#include "ops/cost.h"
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

  // Runs before the step's first task, beside other ops' `prepare`, so it changes nothing that they
  // share. It is the only part that may throw or allocate.
  virtual void prepare(const Step& step, int workers) = 0;
  // Asked once the stages before it have ended, and the same from then on.
  virtual int tasks(int stage) const = 0;
  virtual void run(const Step& step, int stage, int task, uint8_t* scratch) = 0;
  // After `prepare`: those that a task of the first stage begins with, to be fetched before it.
  virtual ReadAhead weights(int /*task*/) const { return ReadAhead(); }
  // After `prepare`: whether the stage must wait until every team has ended the stages before it.
  virtual bool meets(int /*stage*/) const { return false; }
  // Called once with the op in the same place on each team, if all have equally many in the phase.
  virtual void introduce(std::span<Op* const> /*twins*/, int /*team*/) {}

  // What `run` would do, from the same tiling. It reads no weight, page or activation.
  virtual Cost cost(const Step& step, int stage, int task) const = 0;
  // Follows `prepare` in a step that is only predicted, and stands in for data that decides tasks.
  virtual void rehearse() {}

  // A program gives the op only the sequences of this tier of each step.
  int tier = Step::kWhole;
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
  void prepare(const Step& step, int workers) final {
    rows_ = checked_rows(step);
    task_rows_ = std::clamp(rows_ / workers, 1, kMaxTaskRows);
  }
  int tasks(int /*stage*/) const final { return ceil_div(rows_, task_rows_); }
  void run(const Step& step, int /*stage*/, int task, uint8_t* scratch) final {
    for (int row = task * task_rows_; row < end_of(task); ++row)
      run_row(step, row, reinterpret_cast<float*>(scratch));
  }
  Cost cost(const Step& step, int /*stage*/, int task) const final {
    Cost total;
    for (int row = task * task_rows_; row < end_of(task); ++row) total += row_cost(step, row);
    return total;
  }

 protected:
  virtual int checked_rows(const Step& step) const = 0;
  virtual void run_row(const Step& step, int row, float* scratch) = 0;
  virtual Cost row_cost(const Step& step, int row) const = 0;

 private:
  static constexpr int kMaxTaskRows = 4;

  int end_of(int task) const { return std::min(rows_, (task + 1) * task_rows_); }

  int rows_ = 0;
  int task_rows_ = 1;
};

}  // namespace runtime
