#include "ops/feed_forward/experts.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <utility>

#include "base/error.h"
#include "kernels/tuning.h"

namespace runtime {
namespace {

Flow::Extent extent_of(const Projection& projection) {
  return {projection.weight().panels(), projection.weight().layout().panel_bytes};
}

}  // namespace

Experts::Experts(ActivationsPtr input, ActivationsPtr routes, MatrixPtr gate, MatrixPtr up,
                 MatrixPtr down, const ActivationsPtr& hidden, ActivationsPtr output,
                 ExpertExtras extras, std::optional<LinearTerm> shared)
    : input_(std::move(input)),
      routes_(std::move(routes)),
      output_(std::move(output)),
      gated_({kernels_of(input_), std::move(gate), std::move(extras.gate_bias)},
             {kernels_of(input_), std::move(up), std::move(extras.up_bias)}, input_, hidden,
             extras.glu),
      down_(kernels_of(input_), std::move(down), std::move(extras.down_bias)),
      shared_(std::move(shared)),
      top_k_(routes_ ? routes_->width() / 2 : 0),
      flow_({gated_.gate().weight().panels(), gated_.panel_bytes()},
            shared_ ? extent_of(shared_->projection()) : Flow::Extent{}, extent_of(down_)) {
  require(top_k_ > 0, "experts need routes");
  require_rows(routes_, 2 * top_k_);
  down_.require_input(hidden);
  require_rows(output_, down_.weight().rows());
  require(down_.weight().count() == gated_.gate().weight().count(),
          "the experts' weights differ in number");
  if (shared_) shared_->check(output_);
  cursors_.resize(down_.weight().count());
  is_borrowed_.resize(cursors_.size());
  guesses_.reserve(top_k_);
  guessed_groups_.reserve(top_k_);
}

void Experts::arrange(const std::vector<int>& borrowed, bool in_parts) {
  in_parts_ = in_parts;
  is_borrowed_.assign(cursors_.size(), false);
  for (const int expert : borrowed) is_borrowed_[expert] = true;
}

size_t Experts::room_bytes() const {
  return std::max({gated_.gate().room_bytes(), gated_.up().room_bytes(), down_.room_bytes()});
}

void Experts::prepare(const Step& step, int workers) {
  rows_ = input_->rows_in(step);
  workers_ = workers;
  require(routes_->rows_in(step) == rows_ && output_->rows_in(step) == rows_,
          "the experts' inputs and output have different rows");
  const size_t choices = static_cast<size_t>(rows_) * top_k_;
  require(std::cmp_less_equal(choices, gated_.output().capacity()),
          "the experts' hidden rows are too few");
  groups_.reserve(cursors_.size() + choices / Tiling::kMaxRows);
  flow_.prepare(static_cast<int>(std::min<size_t>(choices, kMaxFlowChoices)), workers);
  guesses_.clear();
  tokens_.resize(choices);
  weights_.resize(choices);
  gate_inputs_.resize(choices);
  up_inputs_.resize(choices);
}

int Experts::tasks(int stage) const {
  if (rows_ == 0) return 0;
  if (stage != kGroup && products_ != nullptr) {
    if (stage == kDown) return ceil_div(down_.weight().panels(), summed_panels());
    return stage == kGateUp && (shared_ || choices_ > 0) ? workers_ : 0;
  }
  switch (stage) {
    case kGroup:
      return 1;
    case kGateUp:
      return streams_ ? gate_taper_.tasks()
                      : static_cast<int>(groups_.size()) * gate_tiling_.column_tiles();
    case kEncodeRows:
      if (converts_hidden_) return static_cast<int>(groups_.size());
      return gated_.output().has(Encoding::kQ8Row) ? choices_ : 0;
    default:
      return streams_ ? down_taper_.tasks() : down_tiling_.column_tiles();
  }
}

void Experts::run(const Step& /*step*/, int stage, int task, uint8_t* scratch) {
  if (stage == kGroup) group_by_expert();
  if (stage == kGateUp) products_ != nullptr ? follow_flow(task, scratch) : gate_up(task, scratch);
  if (stage == kEncodeRows)
    converts_hidden_ ? convert_hidden(groups_[task], scratch) : gated_.output().finish_row(task);
  if (stage == kDown) products_ != nullptr ? add_products(down_panels(task)) : down(task, scratch);
}

int Experts::expert_of(int row, int choice) const {
  const float number = routes_->floats(row)[choice];
  const bool is_ours = number >= 0 && number < static_cast<float>(cursors_.size());
  return is_ours ? static_cast<int>(number) : -1;
}

void Experts::group_by_expert() {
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
  cut_into_tasks(ceil_div(first, std::max(1, static_cast<int>(groups_.size()))));
}

void Experts::cut_into_tasks(int typical_rows) {
  constexpr int kGranule = GatedProjection::kGranule;
  const Matrix& gate = gated_.gate().weight();
  const int groups = static_cast<int>(groups_.size());
  streams_ = typical_rows <= Tiling::kStreamingRows;
  converts_hidden_ = !streams_ && down_.converts() && !gated_.output().has(Encoding::kQ8Row);
  const bool flows = streams_ && !in_parts_ && rows_ * top_k_ <= kMaxFlowChoices;
  products_ = flows ? room_for_products() : nullptr;
  if (products_ != nullptr) return start_flow();
  if (streams_) {
    const auto longest = [](const Matrix& weight) {
      return Tiling(weight, 1, 1, 1).panels(0).count;
    };
    gate_taper_ = Taper(groups * gate_granules(), workers_, kMaxStreams / kGranule,
                        ceil_div(longest(gate), kGranule));
    // A down task starts its streams anew for each expert, so it takes more of small panels.
    constexpr size_t kMinBytes = 48 << 10;
    const Matrix& down = down_.weight();
    const size_t runs = ceil_div(kMinBytes, kMaxStreams * down.layout().panel_bytes);
    down_taper_ =
        Taper(down.panels(), workers_, kMaxStreams * static_cast<int>(runs), longest(down));
    return;
  }
  const int wanted = kTasksPerWorker * workers_;
  gate_tiling_ = Tiling(gate, typical_rows, kGranule, ceil_div(wanted, groups),
                        gated_.gate().uses_tiles(), Tiling::Cut::kColumns);
  down_tiling_ =
      Tiling(down_.weight(), typical_rows, 1, wanted, down_.uses_tiles(), Tiling::Cut::kColumns);
  sweep_.reset(ceil_div(down_.weight().panels(), kLanePanels), groups + 1,
               down_tiling_.column_tiles());
}

Taper::Range Experts::gate_granules_of(int task) const {
  if (streams_) return gate_taper_[task];
  const PanelRange panels = gate_tiling_.panels(task);
  const int first = task / gate_tiling_.column_tiles() * gate_granules() +
                    panels.first / GatedProjection::kGranule;
  return {first, first + ceil_div(panels.count, GatedProjection::kGranule)};
}

PanelRange Experts::take_piece(Taper::Range& granules) const {
  const int group = granules.first / gate_granules();
  const int first = granules.first % gate_granules() * GatedProjection::kGranule;
  const int count = std::min((granules.end - granules.first) * GatedProjection::kGranule,
                             gated_.gate().weight().panels() - first);
  granules.first += ceil_div(count, GatedProjection::kGranule);
  return {group, first, count};
}

PanelRange Experts::down_panels(int task) const {
  if (products_ != nullptr) {
    const int first = task * summed_panels();
    return {0, first, std::min(summed_panels(), down_.weight().panels() - first)};
  }
  if (!streams_) return down_tiling_.panels(task);
  const auto [first, end] = down_taper_[task];
  return {0, first % down_.weight().panels(), end - first};
}

void Experts::gate_up(int task, uint8_t* scratch, std::span<const int> experts, bool among) const {
  for (Taper::Range left = gate_granules_of(task); left.first < left.end;) {
    const PanelRange piece = take_piece(left);
    const Group& group = groups_[piece.matrix];
    if (std::ranges::binary_search(experts, group.expert) != among) continue;
    Taper::Range rest = left;
    const PanelRange next = take_piece(rest);
    const int next_expert = groups_[std::min<size_t>(next.matrix, groups_.size() - 1)].expert;
    gate_up(group, of_expert(group.expert, piece, scratch), scratch,
            gated_.gate().start_of(of_expert(next_expert, next, scratch)));
  }
}

void Experts::gate_up(const Group& group, const PanelRange& panels, uint8_t* scratch,
                      const uint8_t* upcoming) const {
  gated_.apply(panels, {&gate_inputs_[group.first], group.count},
               {&up_inputs_[group.first], group.count}, group.first, scratch, upcoming);
}

// Every down task reads all the hidden rows, so they are converted once, where they lie.
void Experts::convert_hidden(Group& group, uint8_t* scratch) const {
  const std::span<uint8_t> place =
      gated_.output().bytes(down_.encoding(), group.first, group.count);
  group.converted_bytes =
      down_.convert({gated_.output().rows(down_.encoding()) + group.first, group.count}, scratch,
                    std::min(place.size(), scratch_bytes()));
  std::copy_n(scratch, group.converted_bytes, place.begin());
}

Prefetch Experts::converted_hidden(const Group& group) const {
  if (group.converted_bytes == 0) return {};
  const uint8_t* start = gated_.output().rows(down_.encoding())[group.first];
  return {start, start + group.converted_bytes};
}

void Experts::start_sum(const PanelRange& panels, uint8_t* scratch) const {
  const int column = panels.first * kPanelRows;
  if (!shared_) {
    for (int row = 0; row < rows_; ++row)
      std::fill_n(output_->floats(row) + column, panels.count * kPanelRows, 0.0F);
    return;
  }
  const int expert = groups_.empty() ? 0 : groups_[0].expert;
  for (int row = 0, parts = ceil_div(rows_, Tiling::kMaxRows); parts > 0; --parts) {
    const int count = (rows_ - row) / parts;
    shared_->apply(panels, row, count, output_->floats(row) + column, output_->float_stride(),
                   scratch, down_.start_of(of_expert(expert, panels, scratch)));
    row += count;
  }
}

// A task owns some output columns and goes through every expert, so each token's experts are added
// in the order of their numbers, with no buffer for each choice's result and no further stage.
void Experts::down(int task, uint8_t* scratch) {
  const auto work = [&](size_t step, const PanelRange& panels) {
    step == 0 ? start_sum(panels, scratch) : add_group(step - 1, panels, task, scratch);
  };
  const PanelRange own = down_panels(task);
  if (streams_) {
    for (size_t step = 0; own.count > 0 && step <= groups_.size(); ++step) work(step, own);
    return;
  }
  sweep_.run(own.first / kLanePanels, ceil_div(own.first + own.count, kLanePanels),
             [&](int step, int first, int end) {
               const int last = std::min(end * kLanePanels, down_.weight().panels());
               work(step, {0, first * kLanePanels, last - first * kLanePanels});
             });
}

void Experts::add_group(size_t index, const PanelRange& panels, int task, uint8_t* scratch) const {
  const Group& group = groups_[index];
  InputRows hidden{gated_.output().rows(down_.encoding()) + group.first, group.count,
                   converted_hidden(group).next};
  const uint8_t* upcoming = nullptr;
  if (index + 1 < groups_.size()) {
    hidden.upcoming = converted_hidden(groups_[index + 1]);
    upcoming = down_.start_of(of_expert(groups_[index + 1].expert, panels, scratch));
  } else if (shared_) {
    upcoming = shared_->projection().start_of(down_panels(task + 1));
  } else {
    upcoming = down_.start_of(of_expert(groups_[0].expert, down_panels(task + 1), scratch));
  }
  const int column = panels.first * kPanelRows;
  const int count = panels.count * kPanelRows;
  auto* products = reinterpret_cast<float*>(scratch + kMatmulScratchBytes);
  down_.apply(of_expert(group.expert, panels, scratch), hidden, products, count, scratch, upcoming);
  for (int i = 0; i < group.count; ++i) {
    const int slot = group.first + i;
    output_->kernels().add_scaled(products + ptrdiff_t{i} * count, weights_[slot], count,
                                  output_->floats(tokens_[slot]) + column);
  }
}

Cost Experts::cost(const Step& /*step*/, int stage, int task) const {
  if (stage == kGroup)
    return {.float_macs = Cost::kScalar * 4 * (rows_ * top_k_ + down_.weight().count())};
  if (stage == kEncodeRows) {
    const int rows = converts_hidden_ ? groups_[task].count : 1;
    return gated_.output().store_cost(1.0 * rows * gated_.output().width());
  }
  if (stage == kGateUp) {
    if (products_ != nullptr) return flow_cost();
    Cost total;
    for (Taper::Range left = gate_granules_of(task); left.first < left.end;) {
      const PanelRange piece = take_piece(left);
      total += gated_.cost(piece.count, groups_[piece.matrix].count);
    }
    return total;
  }
  const int panels = down_panels(task).count;
  if (panels == 0) return {};
  Cost total = Cost::of_floats(rows_ * panels * kPanelRows);
  if (products_ != nullptr) return total + Cost::of_floats(choices_ * panels * kPanelRows);
  if (shared_) total += shared_->projection().cost(panels, rows_);
  for (const Group& group : groups_) total += down_.cost(panels, group.count);
  return total + Cost{.shared_bytes = 1.0 * sizeof(float) * choices_ * panels * kPanelRows};
}

void Experts::rehearse() {
  std::minstd_rand random(rows_);
  std::vector<float> experts(cursors_.size());
  std::iota(experts.begin(), experts.end(), 0.0F);
  for (int row = 0; row < rows_; ++row) {
    for (size_t i = 0; i < std::min<size_t>(top_k_, experts.size()); ++i) {
      std::swap(experts[i], experts[i + random() % (experts.size() - i)]);
      routes_->floats(row)[i] = experts[i];
    }
  }
  group_by_expert();
}

}  // namespace runtime
