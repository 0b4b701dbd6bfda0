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

Schedule::Schedule(std::vector<Phase> phases, int teams) : phases_(std::move(phases)) {
  require(teams > 0, "a program needs a team");
  ops_.resize(teams);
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
        if (seen.insert(op.get()).second) ops_[team].push_back(op.get());
      }
    }
    for (int stage = 0; stage < stages; ++stage) rounds_.push_back({index, stage});
    introduce_twins(phase.teams);
  }
}

int Schedule::tasks(int team, int round) const {
  int total = 0;
  for (const auto& op : ops_in(team, round)) total += tasks_of(*op, rounds_[round].stage);
  return total;
}

int Schedule::meeting_before(int team, int round) const {
  const auto [phase, stage] = rounds_[round];
  for (const auto& op : ops_in(team, round)) {
    if (stage < op->stages() && op->meets(stage)) return teams();
  }
  return stage == 0 ? phases_[phase].meeting : 1;
}

// Whether all but the longest task take about as long as a barrier, a microsecond or two.
bool Schedule::is_brief(const Step& step, int team, const Cursor& cursor) const {
  constexpr int kMaxTasks = 8;
  constexpr double kMaxBytes = 24 << 10;
  constexpr double kMacsPerByte = 4;
  if (cursor.tasks == 1 || cursor.tasks > kMaxTasks) return cursor.tasks == 1;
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
  }
  return total - longest <= kMaxBytes;
}

}  // namespace runtime
