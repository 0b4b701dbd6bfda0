#include "program/forecast.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <utility>

#include "base/error.h"
#include "threads/pool.h"

namespace runtime {
namespace {

// A worker fetches while it multiplies, so the slowest of the three decides. It waits twice as long
// for a line from another node.
double seconds_alone(const Cost& cost, const Rates& rates) {
  return std::max(
      {(cost.memory_bytes + cost.row_bytes + 2 * cost.remote_bytes) / rates.core_bandwidth,
       cost.shared_bytes / rates.cache_bandwidth,
       cost.int8_macs / rates.int8_macs + cost.int16_macs / rates.int16_macs +
           cost.float_macs / rates.float_macs});
}

// When each worker ends, in rising order, if they take the tasks as Worker::share does.
std::vector<double> ends_of(const std::vector<double>& tasks, int workers) {
  const int count = static_cast<int>(tasks.size());
  std::vector<std::pair<int, int>> left(workers);
  using Free = std::pair<double, int>;  // when, and who
  std::priority_queue<Free, std::vector<Free>, std::greater<>> turns;
  for (int worker = 0; worker < workers; ++worker) {
    left[worker] = {Worker::first_task(count, worker, workers),
                    Worker::first_task(count, worker + 1, workers)};
    turns.emplace(0, worker);
  }
  const auto claim = [&](int worker) {
    if (auto& [front, back] = left[worker]; front < back) return front++;
    for (int distance = 0;
         (distance = Worker::next_distance(distance, count, workers)) < workers;) {
      if (auto& [front, back] = left[(worker + distance) % workers]; front < back) return --back;
    }
    return -1;
  };
  std::vector<double> ends;
  while (!turns.empty()) {
    const auto [now, worker] = turns.top();
    turns.pop();
    if (const int task = claim(worker); task >= 0) {
      turns.emplace(now + tasks[task], worker);
    } else {
      ends.push_back(now);
    }
  }
  return ends;
}

// While the busy workers ask for more than memory or the links give, all slow down alike.
double seconds_together(const std::vector<double>& tasks, const Cost& total, int workers,
                        const Rates& rates) {
  const std::vector<double> ends = ends_of(tasks, workers);
  const double least =
      std::max((total.memory_bytes + total.row_bytes + total.remote_bytes) / rates.team_bandwidth,
               total.remote_bytes / rates.remote_bandwidth);
  const double work = std::accumulate(ends.begin(), ends.end(), 0.0);
  double seconds = 0;
  double before = 0;
  for (const double end : ends) {
    seconds += (end - before) * std::max(1.0, workers-- * least / work);
    before = end;
  }
  return seconds;
}

// One team's part in one round.
struct Turn {
  int meeting = 1;
  double seconds = 0;
};

std::vector<Turn> walk(const Schedule& schedule, int team, const Step& step, const Rates& rates,
                       std::vector<RoundForecast>& rounds) {
  std::vector<Turn> turns(schedule.rounds() + 1);
  const auto run = [&](int round, int count, int among) {
    RoundForecast& all = rounds[round];
    std::vector<double> tasks(count);
    Cost total;
    for (int task = 0; task < count; ++task) {
      const Cost cost = schedule.with_task(
          team, round, task,
          [&](const Op& op, int stage, int own) { return op.cost(step, stage, own); });
      total += cost;
      all.work += seconds_alone(cost, rates);
      tasks[task] = seconds_alone(cost, rates) + rates.task_seconds;
      all.longest_task = std::max(all.longest_task, tasks[task]);
    }
    all.tasks = std::max(all.tasks, count);
    all.cost += total;
    turns[round].seconds = seconds_together(tasks, total, among, rates);
  };
  for (Schedule::Cursor cursor;; ++cursor.round) {
    schedule.advance(
        step, team, cursor, schedule.rounds(),
        [&](int round, int meeting) { turns[round].meeting = meeting; },
        [&](int round, int tasks) { run(round, tasks, 1); });
    if (cursor.round == schedule.rounds()) return turns;
    run(cursor.round, cursor.tasks, schedule.workers(team));
    turns[cursor.round].seconds += rates.barrier_seconds;
    rounds[cursor.round].has_barrier = true;
  }
}

}  // namespace

std::vector<RoundForecast> forecast(const Schedule& schedule, const Step& step,
                                    const Rates& rates) {
  require(std::min({rates.core_bandwidth, rates.team_bandwidth, rates.cache_bandwidth,
                    rates.remote_bandwidth, rates.int8_macs, rates.int16_macs, rates.float_macs,
                    rates.task_seconds}) > 0,
          "rates must be above 0");
  for (int team = 0; team < schedule.teams(); ++team) {
    for (Op* op : schedule.ops(team)) op->prepare(step, schedule.workers(team));
  }
  std::vector<RoundForecast> rounds(schedule.rounds());
  std::vector<std::vector<Turn>> turns;
  for (int team = 0; team < schedule.teams(); ++team) {
    for (Op* op : schedule.ops(team)) op->rehearse();
    turns.push_back(walk(schedule, team, step, rates, rounds));
  }

  std::vector<double> clocks(schedule.teams());
  for (int index = 0; index < schedule.rounds(); ++index) {
    RoundForecast& round = rounds[index];
    const std::vector<double> before = clocks;
    for (int team = 0; team < schedule.teams(); ++team) {
      const auto [meeting, seconds] = turns[team][index];
      const auto first = before.begin() + team / meeting * meeting;
      clocks[team] = *std::max_element(first, first + meeting) + seconds +
                     (meeting > 1 ? rates.meeting_seconds : 0);
      round.meeting = std::max(round.meeting, meeting);
    }
    round.phase = schedule.round(index).phase;
    round.seconds = std::ranges::max(clocks) - std::ranges::max(before);
  }
  std::erase_if(rounds, [](const RoundForecast& round) { return round.tasks == 0; });
  return rounds;
}

}  // namespace runtime
