#include "program/schedule.h"

#include <algorithm>
#include <unordered_set>

#include "base/error.h"

namespace runtime {
namespace {

void introduce_twins(const std::vector<Ops>& teams) {
  const size_t count = teams[0].size();
  if (std::ranges::any_of(teams, [&](const Ops& ops) { return ops.size() != count; })) return;
  std::vector<Op*> twins(teams.size());
  for (size_t place = 0; place < count; ++place) {
    for (size_t team = 0; team < teams.size(); ++team) twins[team] = teams[team][place].get();
    for (int team = 0; team < std::ssize(teams); ++team) twins[team]->introduce(twins, team);
  }
}

}  // namespace

Schedule::Schedule(std::vector<Phase> phases, const std::vector<int>& team_sizes)
    : phases_(std::move(phases)) {
  require(!team_sizes.empty() && std::ranges::min(team_sizes) > 0, "each team needs workers");
  for (const int workers : team_sizes) teams_.push_back({workers});
  const int teams = this->teams();
  std::unordered_set<Op*> seen;
  for (int index = 0; index < this->phases(); ++index) {
    const Phase& phase = phases_[index];
    require(std::ssize(phase.teams) == teams, "a phase needs a list of ops for each team");
    require(phase.meeting > 0 && teams % phase.meeting == 0, "teams meet in equal runs");
    int stages = 1;
    for (int team = 0; team < teams; ++team) {
      for (const auto& op : phase.teams[team]) {
        require(op != nullptr, "an op is missing");
        stages = std::max(stages, op->stages());
        if (seen.insert(op.get()).second) teams_[team].ops.push_back(op.get());
      }
    }
    for (int stage = 0; stage < stages; ++stage)
      add_round({index, stage, stage == 0 ? phase.meeting : 1});
    introduce_twins(phase.teams);
  }
}

void Schedule::add_round(const Round& round) {
  rounds_.push_back(round);
  for (int team = 0; team < teams(); ++team) {
    Team& own = teams_[team];
    for (const auto& op : phases_[round.phase].teams[team]) {
      if (round.stage < op->stages()) own.by_round.push_back(op.get());
    }
    own.starts.push_back(static_cast<int>(own.by_round.size()));
  }
}

int Schedule::tasks(int team, int round) const {
  int total = 0;
  for (const Op* op : ops_in(team, round)) total += op->tasks(rounds_[round].stage);
  return total;
}

int Schedule::meeting_before(int team, int round) const {
  const auto meets = [&](const Op* op) { return op->meets(rounds_[round].stage); };
  return teams() > 1 && std::ranges::any_of(ops_in(team, round), meets) ? teams()
                                                                        : rounds_[round].meeting;
}

// Whether all but the longest task take about as long as a barrier: a microsecond or two among 16
// workers, and less among fewer.
bool Schedule::is_brief(const Step& step, int team, const Cursor& cursor) const {
  constexpr int kMaxTasks = 8;
  constexpr double kMacsPerByte = 4;
  if (cursor.tasks == 1 || cursor.tasks > kMaxTasks) return cursor.tasks == 1;
  const double max_bytes = 1536.0 * std::min(workers(team), 16);
  double total = 0;
  double longest = 0;
  for (int task = 0; task < cursor.tasks; ++task) {
    const Cost cost = with_task(team, cursor.round, task, [&](const Op& op, int stage, int own) {
      return op.cost(step.tier(op.tier), stage, own);
    });
    const double size = cost.memory_bytes + cost.row_bytes + cost.remote_bytes +
                        (cost.int8_macs + cost.int16_macs + cost.float_macs) / kMacsPerByte;
    total += size;
    longest = std::max(longest, size);
    if (total - longest > max_bytes) return false;
  }
  return true;
}

}  // namespace runtime
