#include "ops/feed_forward/routed_experts.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <utility>

#include "base/error.h"

namespace runtime {

RoutedExperts::RoutedExperts(ActivationsPtr input, ActivationsPtr routes, MatrixPtr gate,
                             MatrixPtr up, MatrixPtr down, const ActivationsPtr& hidden,
                             ActivationsPtr output, ExpertExtras extras,
                             std::optional<LinearTerm> shared)
    : input_(std::move(input)),
      routes_(std::move(routes)),
      output_(std::move(output)),
      gated_({kernels_of(input_), std::move(gate), std::move(extras.gate_bias)},
             {kernels_of(input_), std::move(up), std::move(extras.up_bias)}, input_, hidden,
             extras.glu),
      down_(kernels_of(input_), std::move(down), std::move(extras.down_bias)),
      shared_(std::move(shared)),
      top_k_(routes_ ? routes_->width() / 2 : 0) {
  require(top_k_ > 0, "experts need routes");
  require_rows(routes_, 2 * top_k_);
  down_.require_input(hidden);
  require_rows(output_, down_.weight().rows());
  require(down_.weight().count() == gated_.gate().weight().count(),
          "the experts' weights differ in number");
  if (shared_) shared_->check(output_);
  cursors_.resize(down_.weight().count());
  is_borrowed_.resize(cursors_.size());
}

void RoutedExperts::prepare(const Step& step) {
  rows_ = input_->rows_in(step);
  require(routes_->rows_in(step) == rows_ && output_->rows_in(step) == rows_,
          "the experts' inputs and output have different rows");
  const size_t choices = static_cast<size_t>(rows_) * top_k_;
  require(std::cmp_less_equal(choices, hidden().capacity()),
          "the experts' hidden rows are too few");
  groups_.reserve(cursors_.size() + choices / Tiling::kMaxRows);
  tokens_.resize(choices);
  weights_.resize(choices);
  gate_inputs_.resize(choices);
  up_inputs_.resize(choices);
}

void RoutedExperts::borrow(const std::vector<int>& experts) {
  is_borrowed_.assign(cursors_.size(), false);
  for (const int expert : experts) is_borrowed_[expert] = true;
}

void RoutedExperts::route_evenly() const {
  std::minstd_rand random(rows_);
  std::vector<float> experts(cursors_.size());
  std::iota(experts.begin(), experts.end(), 0.0F);
  for (int row = 0; row < rows_; ++row) {
    for (size_t i = 0; i < std::min<size_t>(top_k_, experts.size()); ++i) {
      std::swap(experts[i], experts[i + random() % (experts.size() - i)]);
      routes_->floats(row)[i] = experts[i];
    }
  }
}

int RoutedExperts::expert_of(int row, int choice) const {
  const float number = routes_->floats(row)[choice];
  const bool is_ours = number >= 0 && number < static_cast<float>(cursors_.size());
  return is_ours ? static_cast<int>(number) : -1;
}

void RoutedExperts::group() {
  std::ranges::fill(cursors_, 0);
  for (int row = 0; row < rows_; ++row) {
    for (int choice = 0; choice < top_k_; ++choice) {
      if (const int expert = expert_of(row, choice); expert >= 0) ++cursors_[expert];
    }
  }
  groups_.clear();
  int first = 0;
  for (int expert = 0; std::cmp_less(expert, cursors_.size()); ++expert) {
    int left = std::exchange(cursors_[expert], first);
    for (int parts = ceil_div(left, Tiling::kMaxRows); parts > 0; --parts) {
      const int count = left / parts;
      groups_.push_back({expert, first, count});
      first += count;
      left -= count;
    }
  }
  for (int row = 0; row < rows_; ++row) {
    for (int choice = 0; choice < top_k_; ++choice) {
      const int expert = expert_of(row, choice);
      if (expert < 0) continue;
      const int slot = cursors_[expert]++;
      tokens_[slot] = row;
      weights_[slot] = routes_->floats(row)[top_k_ + choice];
      gate_inputs_[slot] = input_->rows(gated_.gate().encoding())[row];
      up_inputs_[slot] = input_->rows(gated_.up().encoding())[row];
    }
  }
  choices_ = first;
}

void RoutedExperts::gate_up(const Group& group, const PanelRange& panels, uint8_t* scratch,
                            const uint8_t* upcoming) const {
  gated_.apply(panels, {&gate_inputs_[group.first], group.count},
               {&up_inputs_[group.first], group.count}, group.first, scratch, upcoming);
}

void RoutedExperts::clear_output(const PanelRange& panels) const {
  for (int row = 0; row < rows_; ++row)
    std::fill_n(output_->floats(row) + ptrdiff_t{panels.first} * kPanelRows,
                panels.count * kPanelRows, 0.0F);
}

void RoutedExperts::add_choice(int slot, const float* product, const PanelRange& panels) const {
  output_->kernels().add_scaled(
      product, weights_[slot], panels.count * kPanelRows,
      output_->floats(tokens_[slot]) + ptrdiff_t{panels.first} * kPanelRows);
}

Cost RoutedExperts::down_cost(int panels) const {
  Cost total{.shared_bytes = 1.0 * sizeof(float) * choices_ * panels * kPanelRows};
  if (shared_) total += shared_->projection().cost(panels, rows_);
  for (const Group& group : groups_) total += down_.cost(panels, group.count);
  return total;
}

}  // namespace runtime
