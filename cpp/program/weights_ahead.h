#pragma once

#include <cstddef>

#include "base/read_ahead.h"
#include "program/schedule.h"

namespace runtime {

// Memory is idle while a team waits for its slowest worker, for other teams, or for a brief round.
// So one that waits fetches the weights of its own tasks in the rounds to come.
class WeightsAhead {
 public:
  WeightsAhead(const Schedule& schedule, int team, int worker)
      : schedule_(&schedule), team_(team), worker_(worker) {}

  // Does a little, at the end of this round. Says whether there is more to do.
  bool step(int ending);

 private:
  void enter(int round);

  const Schedule* schedule_;
  int team_;
  int worker_;
  int round_ = -1;
  int task_ = 0;
  int end_task_ = 0;
  size_t bytes_ = 0;  // since the team last caught up with `round_`
  ReadAhead read_;
};

}  // namespace runtime
