#pragma once

#include <cstdint>

#include "ops/activations.h"
#include "ops/op.h"

namespace runtime {

// How an indexer chooses. It has a key for every `period` tokens, and a span is `block` keys.
//
// For each group, a row of choices holds whole numbers: how many spans were chosen, room for their
// numbers in rising order, and room for their ranks. Rows before `dense_length` are not written.
struct ChoiceRule {
  int top_k = 1;
  int period = 1;
  int block = 1;
  int local = 0;  // the latest spans, which are always chosen
  int groups = 1;

  int keys(int position) const { return (position + 1) / period; }
  int spans(int position) const { return ceil_div(keys(position), block); }
  int dense_length() const { return top_k * block * period + period - 1; }
  int width() const { return groups * (1 + 2 * top_k); }
  int32_t* in(const Activations& choices, int row, int group) const {
    return reinterpret_cast<int32_t*>(choices.floats(row)) + group * (1 + 2 * top_k);
  }
  // Throws unless the rule is in range and these rows can hold its choices.
  void check(const ActivationsPtr& choices) const;
};

// Keeps the `k` highest of spans that come in rising order, and of equal ones the earliest.
//
// A span is noted if it beats the k-th best so far, and the notes are cut back whenever they have
// doubled. So a text of any length needs the same room.
class TopK {
 public:
  static size_t room(int k) { return 2 * capacity(k); }

  static Cost cost(int k, int spans, bool is_bounded);

  TopK() = default;
  // Spans that rank no higher than `bound` are passed over, so it may be left with too few.
  TopK(const Kernels& kernels, int k, int32_t* room, int32_t bound = INT32_MIN);

  // Up to a page of spans, numbered from `first` or by `spans`.
  void offer(const int32_t* ranks, int count, int first);
  void offer(const int32_t* ranks, const int32_t* spans, int count);
  bool is_full() const { return count_ >= k_; }
  // A rank that the k best so far reach.
  int32_t bound();
  // As one group of a row of choices.
  void write(int32_t* choice);

 private:
  static size_t capacity(int k) { return size_t{2} * k + kPageTokens; }
  template <class SpanOf>
  void note(const int32_t* ranks, int count, SpanOf span_of);
  void cut();

  const Kernels* kernels_ = nullptr;
  int k_ = 0;
  int count_ = 0;
  int32_t bound_ = INT32_MIN;  // which no rank has
  int32_t* ranks_ = nullptr;
  int32_t* spans_ = nullptr;
};

// The best of the choices that several teams made, each among its own run of spans. The teams meet
// only in a step that has a choice to make.
class MergeChoices : public RowOp {
 public:
  MergeChoices(std::vector<ActivationsPtr> shares, ChoiceRule rule, ActivationsPtr output);

  size_t scratch_bytes() const override { return sizeof(int32_t) * TopK::room(rule_.top_k); }
  bool meets(int stage) const override { return tasks(stage) > 0; }

 protected:
  int checked_rows(const Step& step) const override;
  void run_row(const Step& step, int row, float* scratch) override;
  Cost row_cost(const Step& step, int row) const override;

 private:
  std::vector<ActivationsPtr> shares_;
  ChoiceRule rule_;
  ActivationsPtr output_;
};

}  // namespace runtime
