// How attention is cut into tasks, so that any number of workers gets the same bits.
//
// Each page has its own softmax, and these merge in a binary tree over the pages' numbers. Any
// aligned run of 2^n pages is a subtree, so a task can take one and leave a single partial result.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>

#include "base/arithmetic.h"
#include "kernels/kernels.h"
#include "ops/cache/key_source.h"
#include "ops/step.h"

namespace runtime {

// Queries that see the same pages, of each key head. A task is a tile of them and a lane of pages.
struct AttentionJob {
  static constexpr int kAllPages = 1 << 25;

  // Scores are found for 16 keys or more at a time.
  static float share_of_last_page(int keys) {
    return static_cast<float>(round_up((keys - 1) % kPageTokens + 1, 16)) / kPageTokens;
  }

  Sequence sequence;
  int first_page;
  int end_page;
  float last_page_share = 1;  // of a whole page's time
  int teams = 1;              // that pool their queries and divide the pages
  int queries = 0;            // in all those teams

  double share = 0;  // of the step's work
  int tile = 0;
  int run = kAllPages;  // pages
  // One for each run, but a short last run may go to the last lane, or be left to the tasks that
  // merge. Those take a query each, which spreads it over all the workers.
  int lanes = 1;
  bool defers_last_run = false;
  int pieces = 1;  // of a query's value columns, each merged by a task of its own
  int first_partial = 0;
  int first_task[2] = {};
  int first_own = 0;  // of the tasks of all its teams, those that fall to this one
  int end_own = 0;

  int pages() const { return end_page - first_page; }
  int tiles() const { return ceil_div(queries, tile); }
  int first_run() const { return first_page / run; }
  int runs() const { return (end_page - 1) / run - first_run() + 1; }
  int start_of(int number) const { return std::clamp(number * run, first_page, end_page); }
  int lane_runs() const { return runs() - (defers_last_run ? 1 : 0); }
  bool has_partials() const { return lanes > 1; }
};

// Times are in units of one query's attention to one page.
struct SplitRule {
  int key_heads;
  int max_tile;
  int stack_rows;    // a task's room for softmaxes
  int partial_rows;  // the team's
  int max_pieces;    // a power of two
  PackTime pack_time;
  double fetch_time;  // of a page, which passes while the last is worked on
  double barrier_time;
};

// Cuts the jobs so that these workers, in each team, are predicted to finish soonest.
// Returns that time.
double split_jobs(std::span<AttentionJob> jobs, const SplitRule& rule, int workers);

// Deals the tasks of pooled jobs to the teams in runs of equal work, so that those which read the
// same pages are on one team.
void deal_tasks(std::span<AttentionJob> jobs, int key_heads, int team);

// The subtrees that wait for their right neighbours, during a walk over some pages.
class PendingSubtrees {
 public:
  static int max_levels(int pages) { return static_cast<int>(std::bit_width(pages + 0U)) + 2; }

  int depth() const { return depth_; }
  // Returns how many of them the page completes.
  int add(int page, bool is_last) {
    const int subtree = is_last ? 0 : page & (page + 1);
    const int before = depth_;
    int start = page;
    while (depth_ > 0 && starts_[depth_ - 1] >= subtree) start = starts_[--depth_];
    starts_[depth_] = start;
    return before - depth_++;
  }

 private:
  int starts_[32] = {};
  int depth_ = 0;
};

}  // namespace runtime
