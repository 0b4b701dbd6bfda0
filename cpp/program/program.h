#pragma once

#include <chrono>
#include <cstddef>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "program/schedule.h"
#include "threads/arena.h"
#include "threads/pool.h"

namespace runtime {

// A model as a list of phases. A step wakes the pool once, and its workers walk them all.
//
// Between two rounds the last worker of a team to arrive leads it: it tells the other teams how far
// its own has come, waits for those that it must meet, and runs any brief rounds by itself.
class Program {
 public:
  // There is one arena for each team, which its workers' scratch comes from.
  Program(std::shared_ptr<Pool> pool, std::vector<std::shared_ptr<Arena>> arenas,
          std::vector<Phase> phases);

  void run(const Step& step);

  // Time that the first team has spent in each phase since the last call.
  std::vector<double> take_phase_seconds();

 private:
  struct TeamState {
    Signal reached;  // `first_position_` plus the round before which all have ended
    Schedule::Cursor cursor;
    std::vector<uint8_t*> scratch;  // for each worker
  };

  void prepare(const Step& step, Worker& worker);
  void walk(const Step& step, int end, Worker& worker);
  void lead(const Step& step, int end, const Worker& worker);
  void arrive(int team, int round, int meeting);
  void run_task(const Step& step, int round, int task, const Worker& worker);

  std::shared_ptr<Pool> pool_;
  std::vector<std::shared_ptr<Arena>> arenas_;
  Schedule schedule_;
  std::vector<TeamState> teams_;
  uint32_t first_position_ = 0;  // grows with every step, and may wrap
  // By team and place, so that the same one is thrown whichever came first.
  std::map<std::pair<int, int>, std::exception_ptr> refusals_;
  std::mutex refusing_;
  std::vector<double> phase_seconds_;
  int timed_phase_ = -1;
  std::chrono::steady_clock::time_point timed_since_;
  std::mutex running_;
};

}  // namespace runtime
