#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "ops/cache/key_source.h"
#include "ops/elementwise.h"
#include "ops/sparse/choice.h"

namespace runtime {

// The ranks in a row of an indexer's room.
inline constexpr int kSegmentTokens = 4 * kPageTokens;

// Which of `count` equal runs of the keys to score, where several teams share the work.
struct KeyShare {
  int index = 0;
  int count = 1;
};

// Another indexer's choices among the same positions, outside which no key is chosen.
struct Candidates {
  ActivationsPtr choices;
  ChoiceRule rule;

  // The first key from `key` on that the token may choose, or INT32_MAX.
  int next(int row, int position, int key) const;
  // Gives the others of a page's keys a rank that is never chosen.
  void mask(int row, int position, int first_key, int32_t* ranks) const;
};

// An indexer: scores every cached key for each token, and chooses the best spans.
//
// A task takes some tokens through all the keys, and keeps only their best. When there are too few
// tokens to occupy the workers, tasks score a run of keys each and a second stage chooses.
class Select : public Op {
 public:
  // A key scores the sum over a group's heads of weight * (query · key), or of its ReLU.
  // `ranks` is room for the scores of separate segments, in rows of kSegmentTokens.
  Select(const HeadPart& query, int heads, std::optional<Columns> weights, bool relu,
         std::shared_ptr<CachedKeys> keys, ChoiceRule rule, KeyShare share, ActivationsPtr ranks,
         ActivationsPtr output, std::optional<Candidates> within = {});

  int stages() const override { return 2; }
  size_t scratch_bytes() const override;
  void prepare(const Step& step, int workers) override;
  int tasks(int stage) const override { return tasks_[stage]; }
  void run(const Step& step, int stage, int task, uint8_t* scratch) override;
  Cost cost(const Step& step, int stage, int task) const override;

 private:
  struct Job {
    Sequence sequence;  // the rows that have a choice to make
    int first_key;
    int end_key;
    int tile;        // tokens in a task
    int segments;    // 0 unless the keys are split
    int runs;        // of whole pieces, each a task
    int first_rank;  // its rows of `ranks_` are [token][group][segment]
    int first_task[2];

    // Of kScoredKeys keys.
    int pieces() const { return ceil_div(std::max(0, end_key - first_key), kScoredKeys); }
    int start_of(int64_t run) const {
      return std::min(end_key, first_key + static_cast<int>(pieces() * run / runs) * kScoredKeys);
    }
  };

  class Chooser;
  struct Workspace;

  void split_keys(Job& job, int workers) const;
  template <class Take>
  void score(const Job& job, int token, int tokens, int first_key, int end_key,
             const Workspace& work, Take take) const;
  int next_page(const Job& job, int token, int tokens, int first) const;
  void score_and_choose(const Job& job, int token, int tokens, const Workspace& work) const;
  void score_run(const Job& job, int token, int tokens, int run, const Workspace& work) const;
  bool samples(const Job& job) const;
  int32_t likely_bound(const Job& job, int choice, const Workspace& work) const;
  void choose(const Job& job, int choice, const Workspace& work) const;
  int32_t* ranks_from(const Job& job, int choice, int key) const;

  HeadReader query_;
  int heads_;
  std::optional<Columns> weights_;
  bool relu_;
  std::shared_ptr<CachedKeys> keys_;
  ChoiceRule rule_;
  KeyShare share_;
  ActivationsPtr ranks_;
  ActivationsPtr output_;
  std::optional<Candidates> within_;
  int max_tile_;
  std::vector<Job> jobs_;
  int tasks_[2] = {};
};

}  // namespace runtime
