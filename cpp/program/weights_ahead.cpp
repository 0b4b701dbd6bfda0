#include "program/weights_ahead.h"

#include "threads/pool.h"

namespace runtime {

bool WeightsAhead::step(int ending) {
  constexpr size_t kMaxBytes = 512 << 10;  // which a recent core's second-level cache holds
  if (round_ <= ending) {
    bytes_ = 0;
    enter(ending + 1);
    return true;
  }
  const size_t before = read_.bytes_left();
  if (bytes_ >= kMaxBytes || round_ == schedule_->rounds()) return false;
  if (read_.step()) {
    bytes_ += before - read_.bytes_left();
  } else if (task_ < end_task_) {
    read_ = schedule_->with_task(team_, round_, task_++,
                                 [](const Op& op, int, int own) { return op.weights(own); });
  } else {
    enter(round_ + 1);
  }
  return true;
}

// Only a first stage's tasks are known before it begins.
void WeightsAhead::enter(int round) {
  const bool is_known = round < schedule_->rounds() && schedule_->round(round).stage == 0;
  const int tasks = is_known ? schedule_->tasks(team_, round) : 0;
  round_ = round;
  task_ = Worker::first_task(tasks, worker_, schedule_->workers(team_));
  end_task_ = Worker::first_task(tasks, worker_ + 1, schedule_->workers(team_));
  read_ = ReadAhead();
}

}  // namespace runtime
