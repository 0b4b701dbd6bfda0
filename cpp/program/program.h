#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "ops/op.h"
#include "threads/arena.h"
#include "threads/pool.h"

namespace runtime {

// Independent ops, whose stages run side by side.
struct Phase {
  std::vector<std::vector<std::shared_ptr<Op>>> teams;
  // Whether an op reads what another team wrote. Only then do teams wait for each other.
  bool crosses_teams;
};

// A model as a list of phases. A step wakes the pool once, and its workers walk them all.
class Program {
 public:
  // There is one arena for each team, which its workers' scratch comes from.
  Program(std::shared_ptr<Pool> pool, std::vector<std::shared_ptr<Arena>> arenas,
          std::vector<Phase> phases);

  // What to call before some of the phases. The pool is free meanwhile, and a call may throw.
  using Pauses = std::map<size_t, std::function<void()>>;

  void run(const Step& step, const Pauses& pauses = {});

  // Time that the first worker has spent in each phase since the last call.
  std::vector<double> take_phase_seconds();

 private:
  void walk(const Step& step, size_t from, size_t to, Worker& worker);

  std::shared_ptr<Pool> pool_;
  std::vector<std::shared_ptr<Arena>> arenas_;
  std::vector<Phase> phases_;
  std::vector<std::vector<uint8_t*>> scratch_;  // [team][worker]
  std::vector<double> phase_seconds_;
  std::mutex running_;
};

}  // namespace runtime
