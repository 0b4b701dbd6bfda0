#pragma once

#include <memory>
#include <vector>

#include "ops/attention/head_writer.h"
#include "ops/attention/key_source.h"
#include "ops/sparse/choice.h"

namespace runtime {

// Attention of each token to a list of its own: the rows of one cache, within the window if there
// is one, and then of a second if there is one. `choices`, if set, thin the last of them.
//
// A token's heads share each gathering of 64 rows. As in Attention, the list is taken in fixed
// segments, by one task or by one each, with the same result to the bit.
class SparseAttention : public Op {
 public:
  // Serves the rows from `first_position`. `partials` is room for separate segments' softmaxes.
  SparseAttention(std::vector<HeadPart> query, int heads, float scale,
                  std::vector<std::shared_ptr<CachedKeys>> sources, ActivationsPtr choices,
                  ChoiceRule rule, int first_position, ActivationsPtr partials,
                  ActivationsPtr output, AttentionExtras extras = {});

  int stages() const override { return 2; }
  size_t scratch_bytes() const override;
  void prepare(const Step& step, int workers) override;
  int tasks(int stage) const override;
  void run(const Step& step, int stage, int task, uint8_t* scratch) override;

 private:
  // Some heads of one token, which share a key head.
  struct Tile {
    int token;  // among `rows_`
    int key_head;
    int first;  // head
    int count;
  };

  struct List;
  struct Workspace;

  List list_of(size_t source, int position) const;
  int segments_of(int position) const;
  void attend(const Step& step, const Tile& tile, int first_segment, int end_segment,
              const Workspace& work) const;
  void attend_rows(const Step& step, const Tile& tile, const CachedKeys& source, const List& list,
                   int first, const Workspace& work, float* softmax) const;
  void merge(int task, float* total) const;
  float* partial(int token, int segment, int head) const;

  HeadReader query_;
  int heads_;
  float scale_;
  std::vector<std::shared_ptr<CachedKeys>> sources_;
  ActivationsPtr choices_;
  ChoiceRule rule_;
  int first_position_;
  ActivationsPtr partials_;
  HeadWriter writer_;
  int group_;
  int softmax_width_;

  std::vector<int> rows_;
  int tile_ = 1;    // heads in a task
  int splits_ = 1;  // or the most segments that a token has
};

}  // namespace runtime
