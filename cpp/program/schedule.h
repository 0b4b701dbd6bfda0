#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "ops/op.h"

namespace runtime {

using Ops = std::vector<std::shared_ptr<Op>>;

// Independent ops, whose stages run side by side.
struct Phase {
  std::vector<Ops> teams;
  // Teams wait for each other before it in runs of this many, as ops read what those wrote.
  int meeting = 1;
};

// The order of a step's work, for running it and for predicting it. A round is one stage of one
// phase, and teams take the rounds at their own pace between meetings.
class Schedule {
 public:
  struct Round {
    int phase;
    int stage;
    int meeting;  // the phase's, before its first stage
  };

  // Where a team is.
  struct Cursor {
    int round = 0;
    int tasks = 0;
  };

  Schedule(std::vector<Phase> phases, const std::vector<int>& team_sizes);

  int teams() const { return static_cast<int>(teams_.size()); }
  int workers(int team) const { return teams_[team].workers; }
  int phases() const { return static_cast<int>(phases_.size()); }
  int rounds() const { return static_cast<int>(rounds_.size()); }
  const Round& round(int index) const { return rounds_[index]; }
  const std::vector<Op*>& ops(int team) const { return teams_[team].ops; }  // each once
  int tasks(int team, int round) const;

  // Calls `visit(op, stage, task)` with one of a round's tasks, numbered through its ops.
  template <class Visit>
  auto with_task(int team, int round, int task, Visit&& visit) const {
    const int stage = rounds_[round].stage;
    auto op = ops_in(team, round).begin();
    for (int count = 0; task >= (count = (*op)->tasks(stage)); ++op) task -= count;
    return visit(**op, stage, task);
  }

  // Moves to the first round from the cursor's that needs the whole team, or else to `end`.
  // `arrive(round, meeting)` comes before any round with tasks, and at `end`; meetings with nothing
  // between them are one. `run_alone(round, tasks)` takes the rounds too brief to repay a barrier.
  template <class Arrive, class RunAlone>
  void advance(const Step& step, int team, Cursor& cursor, int end, Arrive&& arrive,
               RunAlone&& run_alone) const {
    int meeting = 1;
    for (; cursor.round < end; ++cursor.round) {
      meeting = std::lcm(meeting, meeting_before(team, cursor.round));
      cursor.tasks = tasks(team, cursor.round);
      if (cursor.tasks == 0) continue;
      arrive(cursor.round, std::exchange(meeting, 1));
      if (!is_brief(step, team, cursor)) return;
      run_alone(cursor.round, cursor.tasks);
    }
    arrive(end, meeting);
  }

 private:
  // Weights flush the caches between rounds, and the team waits while its leader looks up the next.
  // So the rounds' ops lie end to end, where one line holds those of several.
  struct Team {
    int workers;
    std::vector<Op*> ops{};
    std::vector<Op*> by_round{};
    std::vector<int> starts{0};
  };

  std::span<Op* const> ops_in(int team, int round) const {
    const Team& own = teams_[team];
    return {own.by_round.data() + own.starts[round], own.by_round.data() + own.starts[round + 1]};
  }
  void add_round(const Round& round);
  int meeting_before(int team, int round) const;
  bool is_brief(const Step& step, int team, const Cursor& cursor) const;

  std::vector<Phase> phases_;
  std::vector<Round> rounds_;
  std::vector<Team> teams_;
};

}  // namespace runtime
