#include "program/program.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/error.h"
#include "program/weights_ahead.h"

namespace runtime {
namespace {

const std::vector<int>& team_sizes(const std::shared_ptr<Pool>& pool) {
  require(pool != nullptr, "a program needs a pool");
  return pool->team_sizes();
}

}  // namespace

Program::Program(std::shared_ptr<Pool> pool, std::vector<std::shared_ptr<Arena>> arenas,
                 std::vector<Phase> phases)
    : pool_(std::move(pool)),
      arenas_(std::move(arenas)),
      schedule_(std::move(phases), team_sizes(pool_)),
      teams_(arenas_.size()),
      phase_seconds_(schedule_.phases()) {
  require(
      std::cmp_equal(arenas_.size(), pool_->teams()) && std::ranges::count(arenas_, nullptr) == 0,
      "a program needs an arena for each team");
  size_t scratch_bytes = 0;
  for (int team = 0; team < pool_->teams(); ++team) {
    for (const Op* op : schedule_.ops(team))
      scratch_bytes = std::max(scratch_bytes, op->scratch_bytes());
  }
  for (int team = 0; team < pool_->teams(); ++team) {
    teams_[team].scratch.resize(pool_->team_size(team));
    for (uint8_t*& scratch : teams_[team].scratch) scratch = arenas_[team]->allocate(scratch_bytes);
  }
}

void Program::run(const Step& step) {
  const std::scoped_lock lock(running_);
  first_position_ += schedule_.rounds() + 1;
  refusals_.clear();
  for (TeamState& team : teams_) team.cursor = {};
  pool_->run([&](Worker& worker) {
    prepare(step, worker);
    if (refusals_.empty()) walk(step, schedule_.rounds(), worker);
  });
  if (!refusals_.empty()) std::rethrow_exception(refusals_.begin()->second);
}

// No team starts until all have taken the step, so a refused one changes nothing.
void Program::prepare(const Step& step, Worker& worker) {
  constexpr int kOpsPerTask = 16;
  const int team = worker.team();
  const std::vector<Op*>& ops = schedule_.ops(team);
  const int count = static_cast<int>(ops.size());
  const auto prepare_some = [&](int task) {
    try {
      for (int i = task * kOpsPerTask; i < std::min(count, (task + 1) * kOpsPerTask); ++i)
        ops[i]->prepare(step.tier(ops[i]->tier), pool_->team_size(team));
    } catch (...) {
      const std::scoped_lock lock(refusing_);
      refusals_[{team, task}] = std::current_exception();
    }
  };
  worker.share(ceil_div(count, kOpsPerTask), prepare_some,
               [&] { arrive(team, 0, pool_->teams()); });
}

void Program::walk(const Step& step, int end, Worker& worker) {
  Schedule::Cursor& cursor = teams_[worker.team()].cursor;
  WeightsAhead ahead(schedule_, worker.team(), worker.index());
  int round = -1;
  const auto meanwhile = [&] { return pool_->spins() && ahead.step(round); };
  worker.wait_for_team([&] { lead(step, end, worker); }, meanwhile);
  while ((round = cursor.round) < end) {
    worker.share(
        cursor.tasks, [&](int task) { run_task(step, round, task, worker); },
        [&] {
          ++cursor.round;
          lead(step, end, worker);
        },
        meanwhile);
  }
}

void Program::lead(const Step& step, int end, const Worker& worker) {
  const int team = worker.team();
  const auto keep_time = [&](int round) {
    const auto now = std::chrono::steady_clock::now();
    const std::chrono::duration<double> spent = now - std::exchange(timed_since_, now);
    if (timed_phase_ >= 0) phase_seconds_[timed_phase_] += spent.count();
    timed_phase_ = round < end ? schedule_.round(round).phase : -1;
  };
  schedule_.advance(
      step, team, teams_[team].cursor, end,
      [&](int round, int meeting) {
        if (team == 0) keep_time(round);
        arrive(team, round, meeting);
      },
      [&](int round, int tasks) {
        for (int task = 0; task < tasks; ++task) run_task(step, round, task, worker);
      });
}

// A team tells before it waits, so the one furthest behind can always go on.
void Program::arrive(int team, int round, int meeting) {
  if (teams_.size() == 1) return;
  const uint32_t position = first_position_ + round;
  teams_[team].reached.advance_to(position);
  const int first = team / meeting * meeting;
  for (int other = first; other < first + meeting; ++other)
    teams_[other].reached.wait_to_reach(position, pool_->spins());
}

void Program::run_task(const Step& step, int round, int task, const Worker& worker) {
  uint8_t* scratch = teams_[worker.team()].scratch[worker.index()];
  schedule_.with_task(worker.team(), round, task, [&](Op& op, int stage, int own) {
    op.run(step.tier(op.tier), stage, own, scratch);
  });
}

std::vector<double> Program::take_phase_seconds() {
  const std::scoped_lock lock(running_);
  return std::exchange(phase_seconds_, std::vector<double>(schedule_.phases()));
}

}  // namespace runtime
