#pragma once

#include <memory>
#include <span>
#include <vector>

#include "ops/attention/head_writer.h"
#include "ops/attention/key_split.h"
#include "ops/cache/key_source.h"
#include "ops/op.h"

namespace runtime {

// What dense and sparse attention share: tasks that take a tile of queries through runs of pages,
// and a second stage that merges the runs if they were tasks of their own (see key_split.h).
//
// Teams that keep copies of one cache would each read all the keys. Where it is predicted to
// repay two meetings, the teams pool their queries instead and divide the pages. That changes no
// bit.
class TiledAttention : public Op {
 public:
  // Room for so many partial results lets the cut be as fine as pays.
  static constexpr int kPartialsPerWorker = 256;

  int stages() const final { return 2; }
  size_t scratch_bytes() const final;
  void prepare(const Step& step, int workers) final;
  int tasks(int stage) const final { return tasks_[stage]; }
  void run(const Step& step, int stage, int task, uint8_t* scratch) final;
  bool meets(int /*stage*/) const final { return is_pooled_; }
  void introduce(std::span<Op* const> twins, int team) final;
  Cost cost(const Step& step, int stage, int task) const final;

 protected:
  // Queries of one key head. Those of a job go by token, then by team, then by head.
  struct Tile {
    const AttentionJob* job;
    int key_head;
    int first;
    int count;
  };

  struct Leaf {
    int number;  // in the tree
    int first_position;
    bool is_last;  // of the walk
  };

  struct Workspace : ScratchLayout {
    uint8_t* scratch;  // the source's
    float *queries, *keys, *values, *softmaxes;
    int* positions;
    const KeySource* scaled_for = nullptr;  // of the queries, once they are read

    Workspace(const TiledAttention& op, uint8_t* start);
  };

  // `partials` is room for the softmaxes of separate runs, in rows of `softmax_width`. Ops with the
  // same `content`, if it is not 0, attend to copies of the same rows.
  TiledAttention(std::vector<HeadPart> query, int heads, float scale, const KeySource& source,
                 ActivationsPtr partials, ActivationsPtr output, AttentionExtras extras,
                 int content);

  // Checks the step, and fills in each job's sequence and pages.
  virtual void list_jobs(const Step& step, std::vector<AttentionJob>& jobs) const = 0;
  virtual bool lists_jobs_like(const TiledAttention& other) const = 0;
  virtual size_t source_scratch_bytes() const = 0;
  // Leaves the tile's softmaxes over these pages at the start of `work.softmaxes`.
  virtual void attend(const Step& step, const Tile& tile, int first_page, int end_page,
                      Workspace& work) const = 0;
  virtual Cost attend_cost(const Tile& tile, int first_page, int end_page) const = 0;

  void read_queries(const Tile& tile, const KeySource& source, Workspace& work) const;
  // Adds a page to a walk that keeps its stack at `softmaxes`.
  void attend_page(const Tile& tile, const PackedPage& page, const Leaf& leaf, int window,
                   PendingSubtrees& pending, float* softmaxes, const Workspace& work,
                   Prefetch& prefetch) const;
  void scale_results(const Tile& tile, const KeySource& source, float* softmaxes) const;
  int token_of(const Tile& tile, int i) const {
    return (tile.first + i) / (group_ * tile.job->teams);
  }

  HeadReader query_;
  HeadWriter writer_;
  int softmax_width_;

 private:
  struct Task {
    Tile tile;
    int first_run;
    int end_run;
  };
  struct Owner {
    const TiledAttention* op;
    int query;  // among its own
  };

  // A piece of one of this team's, whose runs are to be merged.
  struct Query {
    const AttentionJob* job;
    const float* partials;
    const float* deferred;  // the last run's softmax, unless it is among them
    int piece;
  };

  bool is_shaped_like(const TiledAttention& other) const;
  bool may_pool(const AttentionJob& job) const;
  double split(bool pools, int workers);
  Task task_of(const AttentionJob& job, int number) const;
  Owner owner_of(const Tile& tile, int i) const;
  float* partial(const AttentionJob& job, int key_head, int query, int run) const;
  const float* merged(const Query& query, int first_run, int count, float* room) const;
  Tile tile_to_merge(const AttentionJob& job, int task) const;
  void merge(const Step& step, const Tile& tile, int piece, Workspace& work) const;
  int piece_width(const AttentionJob& job) const {
    return (softmax_width_ - kSoftmaxTail) / job.pieces;
  }
  void finish(const AttentionJob& job, int key_head, int query, float* softmax, int piece = 0,
              int pieces = 1) const;

  float scale_;
  int content_;
  int group_;
  ptrdiff_t page_bytes_;  // of one key head
  SplitRule rule_;
  ActivationsPtr partials_;
  std::vector<const TiledAttention*> twins_;
  int rank_ = 0;  // among the twins

  std::vector<AttentionJob> jobs_;
  bool is_pooled_ = false;
  int tasks_[2] = {};
};

}  // namespace runtime
