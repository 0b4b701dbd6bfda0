#include "ops/step.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "kernels/kernels.h"

namespace runtime {

Sequence Lengths::part_of(Sequence sequence) const {
  const int end = sequence.past + sequence.length;
  const int first = std::clamp(first_position, sequence.past, end);
  const int length = std::clamp(end_position, first, end) - first;
  sequence.first_row += first - sequence.past;
  sequence.past = first;
  sequence.length = min <= length && length <= max ? length : 0;
  return sequence;
}

Step::Step(Batch batch, Logits logits) : batch_(std::move(batch)), logits_(logits) {
  const std::vector<int32_t>& offsets = batch_.offsets;
  const size_t count = batch_.past.size();
  require(count > 0 && offsets.size() == count + 1, "a batch needs one more offset than sequences");
  require(offsets.front() == 0 && std::cmp_equal(offsets.back(), batch_.tokens.size()),
          "offsets must run from 0 to the number of tokens");
  require(std::ranges::adjacent_find(offsets, std::greater_equal()) == offsets.end(),
          "every sequence needs a token");
  require(batch_.pools > 0 && batch_.pages.size() % (count * batch_.pools) == 0,
          "every sequence needs a page table");
  pool_size_ = batch_.pages.size() / batch_.pools;
  highest_pages_.resize(batch_.pools);
  const size_t table_size = pool_size_ / count;
  for (size_t s = 0; s < count; ++s) {
    add_sequence({offsets[s], offsets[s + 1] - offsets[s], batch_.past[s],
                  batch_.pages.data() + s * table_size},
                 table_size);
  }
  check_outputs();
  assign_states();
  for (const int32_t kept : batch_.tiers) {
    require(kept >= 0 && std::cmp_less_equal(kept, count), "a tier is out of range");
    tiers_.emplace_back(std::cmp_equal(kept, count) ? nullptr : new Step(*this, kept));
  }
}

// The page tables stay the whole step's.
Step::Step(const Step& whole, int sequences)
    : logits_(whole.logits_),
      sequences_(whole.sequences_.begin(), whole.sequences_.begin() + sequences),
      positions_(whole.positions_),
      row_pages_(whole.row_pages_),
      pool_size_(whole.pool_size_),
      highest_pages_(whole.highest_pages_),
      highest_state_(whole.highest_state_) {
  batch_.tokens.assign(whole.tokens().begin(),
                       whole.tokens().begin() + whole.batch_.offsets[sequences]);
  batch_.outputs = whole.outputs();
  batch_.pools = whole.batch_.pools;
  check_outputs();
}

void Step::check_outputs() const {
  for (const int32_t row : batch_.outputs)
    require(row >= 0 && row < rows(), "an output row is out of range");
}

const int32_t* Step::table(int row, int pool) const {
  return row_pages_[row] - positions_[row] / kPageTokens + table_offset(pool);
}

int Step::highest_page(int pool) const {
  if (batch_.pools == 1) return highest_pages_[0];
  require(pool < batch_.pools, "every pool needs page tables");
  return highest_pages_[pool];
}

void Step::assign_states() {
  const std::vector<int32_t>& states = batch_.states;
  require(states.empty() || states.size() == 2 * sequences_.size(),
          "every sequence needs two states");
  require(batch_.drafted.empty() || batch_.drafted.size() == sequences_.size(),
          "every sequence needs the length of its draft");
  for (size_t s = 0; s < sequences_.size(); ++s) {
    const int source = states.empty() ? static_cast<int>(s) : states[2 * s];
    const int target = states.empty() ? source : states[2 * s + 1];
    require(source >= 0 && target >= 0, "a state is out of range");
    require(states.empty() || std::ranges::count(states, target) == 1 + (source == target),
            "a state that one sequence writes is used by another");
    sequences_[s].source_state = source;
    sequences_[s].target_state = target;
    const int drafted = batch_.drafted.empty() ? 0 : batch_.drafted[s];
    require(drafted >= 0 && drafted <= sequences_[s].length, "a draft's length is out of range");
    sequences_[s].drafted = drafted;
    highest_state_ = std::max({highest_state_, source, target});
  }
}

void Step::add_sequence(const Sequence& sequence, size_t table_size) {
  constexpr int kLongest = 1 << 30;
  require(sequence.past >= 0 && sequence.past <= kLongest - sequence.length,
          "a past length is out of range");
  const int end = sequence.past + sequence.length;
  const size_t used = ceil_div(end, kPageTokens);
  require(used <= table_size, "a page table is shorter than its sequence");
  for (int pool = 0; pool < batch_.pools; ++pool) {
    const int32_t* table = pages(sequence, pool);
    const auto [lowest, highest] = std::minmax_element(table, table + used);
    require(*lowest >= 0, "a page is out of range");
    highest_pages_[pool] = std::max(highest_pages_[pool], *highest);
  }
  for (int position = sequence.past; position < end; ++position) {
    positions_.push_back(position);
    row_pages_.push_back(sequence.pages + position / kPageTokens);
  }
  sequences_.push_back(sequence);
}

}  // namespace runtime
