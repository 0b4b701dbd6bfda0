#include "ops/sparse/choice.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "base/error.h"

namespace runtime {
namespace {

// Bit i says whether rank i, of up to 64, is above the bound.
uint64_t bits_above(const int32_t* ranks, int count, int32_t bound) {
  using Four = int32_t __attribute__((vector_size(16)));
  uint64_t bits = 0;
  int i = 0;
  for (; i + 16 <= count; i += 16) {
    Four some{};
#pragma GCC unroll 4
    for (int j = 0; j < 16; j += 4)
      some |= (load_unaligned<Four>(ranks + i + j) > bound) & (Four{1, 2, 4, 8} << j);
    const auto halves = std::bit_cast<std::array<uint64_t, 2>>(some);
    const uint64_t pair = halves[0] | halves[1];
    bits |= ((pair | pair >> 32) & 0xffff) << i;
  }
  for (; i < count; ++i) bits |= uint64_t{ranks[i] > bound} << i;
  return bits;
}

}  // namespace

void ChoiceRule::check(const ActivationsPtr& choices) const {
  require(std::min({top_k, period, block, groups}) > 0 && std::max(period, block) <= (1 << 12) &&
              int64_t{top_k} * period * block <= (1 << 20) && groups <= 64 && local >= 0 &&
              local <= top_k,
          "an indexer's rule is out of range");
  require_rows(choices, width());
  require(choices->row_set() == RowSet::kTokens, "every token has a choice");
}

// With ranks in no order, the notes are cut each time that the spans have doubled.
Cost TopK::cost(int k, int spans, bool is_bounded) {
  const double cuts = is_bounded ? 2 : std::bit_width(0U + std::max(0, spans - 1) / k);
  return {.float_macs = Cost::kScalar * (0.25 * spans + 4 * cuts * k)};
}

TopK::TopK(const Kernels& kernels, int k, int32_t* room, int32_t bound)
    : kernels_(&kernels), k_(k), bound_(bound), ranks_(room), spans_(room + capacity(k)) {}

template <class SpanOf>
void TopK::note(const int32_t* ranks, int count, SpanOf span_of) {
  ptrdiff_t end = count_;
  for (uint64_t left = bits_above(ranks, count, bound_); left != 0; left &= left - 1, ++end) {
    const int i = std::countr_zero(left);
    ranks_[end] = ranks[i];
    spans_[end] = span_of(i);
  }
  count_ = static_cast<int>(end);
  if (count_ >= 2 * k_) cut();
}

void TopK::offer(const int32_t* ranks, int count, int first) {
  note(ranks, count, [first](int i) { return first + i; });
}

void TopK::offer(const int32_t* ranks, const int32_t* spans, int count) {
  note(ranks, count, [spans](int i) { return spans[i]; });
}

void TopK::cut() {
  // Bisects for a bound that at most k ranks are above, and at least k reach.
  int64_t low = int64_t{bound_} - 1;
  int64_t high = kernels_->highest_rank(ranks_, count_);
  int above = 0;
  while (above < k_ && high - low > 1) {
    const auto middle = static_cast<int32_t>(low + (high - low) / 2);
    if (const int found = kernels_->count_above(ranks_, count_, middle); found > k_) {
      low = middle;
    } else {
      high = middle;
      above = found;
    }
  }
  const int32_t bound = bound_ = static_cast<int32_t>(high);
  int ties = k_ - above;
  ptrdiff_t end = 0;
  for (int i = 0, count = count_; i < count; ++i) {
    const int32_t rank = ranks_[i];
    ranks_[end] = rank;
    spans_[end] = spans_[i];
    end += rank > bound;
    if (rank == bound && ties-- > 0) ++end;
  }
  count_ = static_cast<int>(end);
}

int32_t TopK::bound() {
  if (count_ > k_) cut();
  return bound_;
}

void TopK::write(int32_t* choice) {
  if (count_ > k_) cut();
  choice[0] = count_;
  std::copy_n(spans_, count_, choice + 1);
  std::copy_n(ranks_, count_, choice + 1 + k_);
}

MergeChoices::MergeChoices(std::vector<ActivationsPtr> shares, ChoiceRule rule,
                           ActivationsPtr output)
    : shares_(std::move(shares)), rule_(rule), output_(std::move(output)) {
  rule_.check(output_);
  for (const ActivationsPtr& share : shares_) rule_.check(share);
}

int MergeChoices::checked_rows(const Step& step) const {
  for (const ActivationsPtr& share : shares_) share->rows_in(step);
  const int rows = output_->rows_in(step);
  const auto chooses = [&](const Sequence& sequence) {
    return sequence.past + sequence.length > rule_.dense_length();
  };
  return std::ranges::any_of(step.sequences(), chooses) ? rows : 0;
}

void MergeChoices::run_row(const Step& step, int row, float* scratch) {
  if (step.position(row) < rule_.dense_length()) return;
  for (int group = 0; group < rule_.groups; ++group) {
    TopK best(output_->kernels(), rule_.top_k, reinterpret_cast<int32_t*>(scratch));
    for (const ActivationsPtr& share : shares_) {
      const int32_t* spans = rule_.in(*share, row, group) + 1;
      const int count = std::min(spans[-1], rule_.top_k);
      for (int i = 0; i < count; i += kPageTokens)
        best.offer(spans + rule_.top_k + i, spans + i, std::min(kPageTokens, count - i));
    }
    best.write(rule_.in(*output_, row, group));
  }
}

Cost MergeChoices::row_cost(const Step& step, int row) const {
  Cost total;
  if (step.position(row) < rule_.dense_length()) return total;
  const int count = static_cast<int>(shares_.size());
  const int spans = std::min(rule_.spans(step.position(row)), rule_.top_k * count);
  const double numbers = rule_.groups * (1 + 2.0 * spans / count);  // that a share has written
  for (const ActivationsPtr& share : shares_) total += share->read_cost(numbers, *output_);
  return total + TopK::cost(rule_.top_k, spans, false) * rule_.groups;
}

}  // namespace runtime
