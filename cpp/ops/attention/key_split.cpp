#include "ops/attention/key_split.h"

#include <cmath>
#include <limits>

namespace runtime {
namespace {

constexpr double kQueryTime = 0.25;    // to read one and turn it to fixed point
constexpr double kPartialTime = 0.28;  // to write one, and again to merge it
// The slowest worker is late by this share of its work, unless the others can steal that much.
constexpr double kLateness = 0.15;
constexpr int kMaxRounds = 8;
// How much slower than alone a worker reads while all do: from its own memory, and another team's.
constexpr double kCrowding = 1.7;
constexpr double kRemoteCrowding = 3.6;
constexpr int kMinCrowd = 8;  // fewer workers are bound by their own cores

double pages_of(const AttentionJob& job, int first, int end) {
  return end - first - (end == job.end_page ? 1.0 - job.last_page_share : 0);
}

// Of the tiles that read a page, all but one find it in a cache, which is twice as fast.
double page_time(int queries, int tiles, const SplitRule& rule) {
  return std::max(queries + rule.pack_time.for_tile(queries),
                  rule.fetch_time * (tiles + 1) / (2 * tiles));
}

int end_of_lanes(const AttentionJob& job) {
  return job.start_of(job.first_run() + job.lane_runs());
}

// The tiles that share one reading of a page. In several rounds they follow each other, and it may
// have left the caches.
int readers_of(const AttentionJob& job, int rounds, int team_size) {
  return rounds == 1 ? std::min(job.tiles(), team_size) : 1;
}

// The least that one team's memory allows, summed over its workers.
double memory_time(const AttentionJob& job, const SplitRule& rule, int rounds, int team_size) {
  const double readings = 1.0 * job.tiles() / readers_of(job, rounds, team_size);
  const double rows = job.lanes * (kQueryTime + (job.has_partials() ? kPartialTime : 0));
  const double alone = job.pages() * rule.fetch_time * readings + job.queries * rows;
  return (team_size >= kMinCrowd ? kCrowding : 1) * rule.key_heads * alone / job.teams;
}

double longest_task(const AttentionJob& job, const SplitRule& rule, int rounds, int team_size) {
  const int readers = readers_of(job, rounds, team_size);
  const int last_lane = job.start_of(job.first_run() + job.lanes - 1);
  const double pages = std::max(pages_of(job, last_lane, end_of_lanes(job)),
                                1.0 * std::min(job.run, last_lane - job.first_page));
  const double partials = job.has_partials() ? job.lane_runs() - job.lanes + 1 : 0;
  const double rows = job.tile * (kQueryTime + partials * kPartialTime);
  // A worker waits for its queries, but not for its stores.
  return std::max({pages * page_time(job.tile, readers, rule) + job.tile * kQueryTime,
                   pages * rule.fetch_time / readers + rows,
                   kRemoteCrowding * rows * (job.teams - 1) / job.teams});
}

int64_t partial_rows(const AttentionJob& job, const SplitRule& rule) {
  return job.has_partials() ? int64_t{rule.key_heads} * job.runs() * (job.queries / job.teams) : 0;
}

// `workers` is the job's share of a team.
double merge_time(const AttentionJob& job, const SplitRule& rule, double workers) {
  if (!job.has_partials()) return 0;
  const int queries = job.queries / job.teams;
  const double each = rule.key_heads * queries / workers;
  const double deferred = job.defers_last_run ? pages_of(job, end_of_lanes(job), job.end_page) : 0;
  const double tasks = std::ceil(each * job.pieces);
  return rule.barrier_time + tasks * deferred * page_time(1, queries, rule) +
         std::max(tasks / job.pieces, kCrowding * each) * job.runs() * kPartialTime;
}

double work_of(const AttentionJob& job, const SplitRule& rule) {
  return job.pages() * page_time(job.queries, 1, rule) / job.teams;
}

// Into its share of `rounds` tasks for each worker, unless even the widest tiles are more.
void cut(AttentionJob& job, const SplitRule& rule, int rounds, int team_size) {
  const double workers = job.share * team_size;
  const auto tasks = static_cast<int>(rounds * workers * job.teams / rule.key_heads);
  const auto room = static_cast<int64_t>(job.share * rule.partial_rows);
  const int max_tile =
      std::min(rule.max_tile, rule.stack_rows / PendingSubtrees::max_levels(job.pages()));
  const int min_tiles = ceil_div(job.queries, max_tile);
  job.run = AttentionJob::kAllPages;
  job.lanes = 1;
  job.defers_last_run = false;
  job.tile = ceil_div(job.queries, std::max(min_tiles, tasks));
  if (tasks < 2 * min_tiles) return;
  const auto spare = static_cast<unsigned>(workers * job.teams / rule.key_heads / job.queries);
  job.pieces = std::clamp(static_cast<int>(std::bit_floor(spare)), 1, rule.max_pieces);

  const auto time_of = [&](const AttentionJob& each) {
    return std::max(rounds * longest_task(each, rule, rounds, team_size),
                    memory_time(each, rule, rounds, team_size) / workers) +
           merge_time(each, rule, workers);
  };
  double best = time_of(job);
  AttentionJob other = job;
  for (other.run = static_cast<int>(std::bit_floor(job.pages() + 0U)); other.run > 0;
       other.run /= 2) {
    const int runs = other.runs();
    if ((runs - 1) * min_tiles > tasks) break;
    for (other.lanes = std::max(2, runs - 1); other.lanes <= runs; ++other.lanes) {
      if (other.lanes * min_tiles > tasks || partial_rows(other, rule) > room) break;
      other.tile = ceil_div(job.queries, tasks / other.lanes);
      for (const bool defers : {false, true}) {
        other.defers_last_run = defers && other.lanes < runs;
        if (const double time = time_of(other); time < best) {
          best = time;
          job = other;
        }
      }
    }
  }
}

// Gives each job its share of `rounds` tasks for each worker. Returns the predicted time.
double cut_all(std::span<AttentionJob> jobs, const SplitRule& rule, int rounds, int workers,
               double work) {
  double longest = 0;
  double total = 0;
  double merging = 0;
  double reading = 0;
  double tasks = 0;  // of one team
  int64_t used = 0;
  for (AttentionJob& job : jobs) {
    job.share = work_of(job, rule) / work * (1 + 1e-9);
    cut(job, rule, rounds, workers);
    job.first_partial = static_cast<int>(used);
    used += partial_rows(job, rule);
    const double count = 1.0 * rule.key_heads * job.tiles() * job.lanes / job.teams;
    const double time = longest_task(job, rule, rounds, workers);
    longest = std::max(longest, time);
    merging = std::max(merging, merge_time(job, rule, job.share * workers));
    total += count * time;
    tasks += count;
    reading += memory_time(job, rule, rounds, workers);
  }
  const double in_rounds = std::ceil(tasks / workers - 1e-9) * longest;
  const double busy = std::min(in_rounds, total / workers + longest);
  const double lateness = workers > 1 ? std::min(kLateness * busy, longest / 2) : 0;
  return std::max(busy + lateness, reading / workers) + merging;
}

}  // namespace

double split_jobs(std::span<AttentionJob> jobs, const SplitRule& rule, int workers) {
  double work = 0;
  for (const AttentionJob& job : jobs) work += work_of(job, rule);
  int best_rounds = kMaxRounds;
  double best = std::numeric_limits<double>::max();
  const bool has_plenty = std::ssize(jobs) >= int64_t{kMaxRounds} * workers;
  for (int rounds = 1; rounds <= kMaxRounds && !has_plenty; rounds *= 2) {
    if (const double time = cut_all(jobs, rule, rounds, workers, work); time < best) {
      best = time;
      best_rounds = rounds;
    }
  }
  return cut_all(jobs, rule, best_rounds, workers, work);
}

void deal_tasks(std::span<AttentionJob> jobs, int key_heads, int team) {
  double pooled = 0;
  for (const AttentionJob& job : jobs) pooled += job.teams > 1 ? job.share : 0;
  double before = 0;
  for (AttentionJob& job : jobs) {
    const int tasks = key_heads * job.lanes * job.tiles();
    const auto edge = [&](int next_team) {
      if (next_team == job.teams) return tasks;
      const double part = (pooled * next_team / job.teams - before) / job.share;
      return static_cast<int>(std::lround(std::clamp(part, 0.0, 1.0) * tasks));
    };
    job.first_own = job.teams > 1 ? edge(team) : 0;
    job.end_own = job.teams > 1 ? edge(team + 1) : tasks;
    if (job.teams > 1) before += job.share;
  }
}

}  // namespace runtime
