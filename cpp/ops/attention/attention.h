#pragma once

#include <memory>
#include <vector>

#include "ops/activations.h"
#include "ops/attention/head_writer.h"
#include "ops/attention/key_source.h"
#include "ops/attention/rope.h"
#include "ops/op.h"

namespace runtime {

// Causal attention over a paged cache, for grouped queries and for both forms of latent attention.
//
// Keys are taken in segments at fixed positions, each with its own softmax, merged in order. One
// task can do them all, or each can be a task when there are too few queries to occupy the
// workers; the result is the same to the bit.
class Attention : public Op {
 public:
  // `partials` is room for the softmaxes of separate segments, in rows of `softmax_width`.
  Attention(std::vector<HeadPart> query, int heads, float scale, std::shared_ptr<KeySource> source,
            Lengths lengths, ActivationsPtr partials, ActivationsPtr output,
            AttentionExtras extras = {});

  int stages() const override { return 2; }
  size_t scratch_bytes() const override;
  void prepare(const Step& step, int workers) override;
  int tasks(int stage) const override { return tasks_[stage]; }
  void run(const Step& step, int stage, int task, uint8_t* scratch) override;

 private:
  // One sequence's work. For each key head, query q is token q / group's head q % group.
  struct Job {
    Sequence sequence;
    int queries;
    int tile;           // queries in a task
    int splits;         // 1, or the number of segments in sight
    int first_partial;  // its rows are [key head][segment][query]
    int first_task[2];
  };

  struct Tile {
    const Job* job;
    int key_head;
    int first;
    int count;
  };

  struct Workspace;

  int first_key(int position) const { return std::max(0, position + 1 - writer_.window()); }
  void attend(const Job& job, int task, uint8_t* scratch) const;
  void attend_segment(const Tile& tile, int segment, const Workspace& work, float* softmax) const;
  void merge(const Job& job, int task, float* total) const;
  float* partial(const Job& job, int key_head, int segment, int query) const;
  void finish(const Job& job, int key_head, int query, float* softmax) const;

  HeadReader query_;
  std::shared_ptr<KeySource> source_;
  Lengths lengths_;
  ActivationsPtr partials_;
  HeadWriter writer_;
  float scale_;
  int group_;
  int softmax_width_;
  std::vector<Job> jobs_;
  int tasks_[2] = {};
};

}  // namespace runtime
