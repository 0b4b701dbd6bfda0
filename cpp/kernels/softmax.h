// What lies around attention's two products, whichever instructions make those.
#pragma once

#include "kernels/strip.h"

namespace runtime::RUNTIME_ISA {

using Scores = float[kPageTokens];
inline constexpr int kMaxWeighedRows = 16;

// Replaces each row of scores by fixed-point weights, and gives the scale of their products with
// the values. Writes the tails of the page's softmaxes.
void weigh(const Attend&, ptrdiff_t first, ptrdiff_t rows, Scores* scores, float* softmaxes,
           float* scales);
void see_nothing(float* softmaxes, int count, ptrdiff_t value_width);
void merge_softmaxes(const float* earlier, const float* later, int count, int value_width,
                     float* total);
// Kernels::attend, for a job with `rows`.
void attend_in_place(const Attend&, Prefetch&);

// Takes a page's softmaxes as Attend says, one tile of queries at a time and in their order.
class SoftmaxStack {
 public:
  SoftmaxStack(const Attend& job, Prefetch& prefetch)
      : job_(&job),
        prefetch_(prefetch.later == nullptr ? &prefetch : nullptr),
        end_(prefetch.end),
        share_(ceil_div<ptrdiff_t>(end_ - prefetch.next, job.query_count)) {}

  // `attend(visible, softmaxes)` writes those of this page alone, if the tile sees any of it.
  template <class Attention>
  RUNTIME_INLINE void push(int first, int rows, Attention&& attend) const {
    const Attend& job = *job_;
    // Each tile fetches its share, or the first would wait for memory and the rest leave it idle.
    if (prefetch_ != nullptr) prefetch_->end = end_ - share_ * (job.query_count - first - rows);
    const int visible = job.positions[first + rows - 1] - job.first_position + 1;
    if (visible <= 0 && job.depth > 0) return;  // an earlier page was their last
    const int merges = visible <= kPageTokens ? job.depth : job.merges;
    // Sums that are merged at once all pass through the same rows, which stay in the cache.
    float* top = level(job.depth, merges > 0 ? 0 : first);
    if (visible <= 0 || job.positions[first] - job.first_position + 1 - job.window >= kPageTokens) {
      see_nothing(top, rows, job.value_width);
    } else {
      attend(lesser(kPageTokens, visible), top);
    }
    for (int below = job.depth - 1; below >= job.depth - merges; --below) {
      merge_softmaxes(level(below, first), top, rows, job.value_width, level(below, first));
      top = level(below, first);
    }
  }

 private:
  float* level(ptrdiff_t number, ptrdiff_t row) const {
    return job_->softmaxes +
           (number * job_->query_count + row) * (job_->value_width + kSoftmaxTail);
  }

  const Attend* job_;
  Prefetch* prefetch_;  // null if it is a list of scattered rows
  const uint8_t* end_;
  ptrdiff_t share_;
};

}  // namespace runtime::RUNTIME_ISA
