// Predicts a step's time on a machine that need not exist, from the schedule that would run there.
#pragma once

#include <vector>

#include "program/schedule.h"

namespace runtime {

// Bytes and multiply-adds a second, and seconds.
struct Rates {
  double core_bandwidth;    // one worker, from its team's memory
  double team_bandwidth;    // all of a team's workers together
  double cache_bandwidth;   // one worker, from the last cache
  double remote_bandwidth;  // one team from the others' memory, while all do the same
  double int8_macs;         // one worker's
  double int16_macs;
  double float_macs;
  double task_seconds;     // to claim a task and wait for its first bytes
  double barrier_seconds;  // from a team's last arrival until all have passed
  double meeting_seconds;  // what waiting for other teams adds to that
};

// A round in which some team has tasks.
struct RoundForecast {
  int phase = 0;
  int tasks = 0;             // of the team with most
  bool has_barrier = false;  // or else one worker runs it inside the barrier before
  int meeting = 1;           // teams that wait for each other before it
  double longest_task = 0;   // seconds, with memory to itself
  double work = 0;           // the same for all tasks, end to end, without `task_seconds`
  double seconds = 0;        // by which it puts off the slowest team's end
  Cost cost;                 // of all teams
};

// Prepares the ops for the step, so they must not be part of a running program.
std::vector<RoundForecast> forecast(const Schedule& schedule, const Step& step, const Rates& rates);

}  // namespace runtime
