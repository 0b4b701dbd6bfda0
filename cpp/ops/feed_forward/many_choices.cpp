#include "ops/feed_forward/many_choices.h"

#include <algorithm>

#include "kernels/tuning.h"

namespace runtime {
namespace {

using enum RoutedExperts::Stage;
using Group = RoutedExperts::Group;

constexpr int kGranule = GatedProjection::kGranule;
constexpr int kLanePanels = 2;  // which divides the tiles of many rows

}  // namespace

void ManyChoices::prepare(int workers) {
  workers_ = workers;
  converted_bytes_.resize(experts_->groups().capacity());
}

void ManyChoices::start() {
  const Projection& gate = experts_->gated().gate();
  const Projection& down = experts_->down();
  const int rows = experts_->typical_rows();
  streams_ = rows <= Tiling::kStreamingRows;
  converts_hidden_ = !streams_ && down.converts() && !experts_->hidden().has(Encoding::kQ8Row);
  if (streams_) {
    const auto longest = [](const Projection& projection) {
      return Tiling(projection.weight(), 1, 1, 1).panels(0).count;
    };
    gate_taper_ = Taper(group_count() * gate_granules(), workers_, kMaxStreams / kGranule,
                        ceil_div(longest(gate), kGranule));
    // A down task starts its streams anew for each expert, so it takes more of small panels.
    constexpr size_t kMinBytes = 48 << 10;
    const size_t runs = ceil_div(kMinBytes, kMaxStreams * down.weight().layout().panel_bytes);
    down_taper_ = Taper(down.weight().panels(), workers_, kMaxStreams * static_cast<int>(runs),
                        longest(down));
    return;
  }
  const int wanted = kTasksPerWorker * workers_;
  gate_tiling_ = Tiling(gate.weight(), rows, kGranule, ceil_div(wanted, group_count()),
                        gate.uses_tiles(), Tiling::Cut::kColumns);
  down_tiling_ = Tiling(down.weight(), rows, 1, wanted, down.uses_tiles(), Tiling::Cut::kColumns);
  sweep_.reset(ceil_div(down.weight().panels(), kLanePanels), group_count() + 1,
               down_tiling_.column_tiles());
}

int ManyChoices::tasks(int stage) const {
  if (stage == kGateUp)
    return streams_ ? gate_taper_.tasks() : group_count() * gate_tiling_.column_tiles();
  if (stage == kDown) return streams_ ? down_taper_.tasks() : down_tiling_.column_tiles();
  if (converts_hidden_) return group_count();
  return experts_->hidden().has(Encoding::kQ8Row) ? experts_->choices() : 0;
}

void ManyChoices::run(int stage, int task, uint8_t* scratch) {
  if (stage == kGateUp) gate_up(task, scratch);
  if (stage == kEncodeRows)
    converts_hidden_ ? convert_hidden(task, scratch) : experts_->hidden().finish_row(task);
  if (stage == kDown) down(task, scratch);
}

Taper::Range ManyChoices::gate_granules_of(int task) const {
  if (streams_) return gate_taper_[task];
  const PanelRange panels = gate_tiling_.panels(task);
  const int first = task / gate_tiling_.column_tiles() * gate_granules() + panels.first / kGranule;
  return {first, first + ceil_div(panels.count, kGranule)};
}

PanelRange ManyChoices::take_piece(Taper::Range& granules) const {
  const int group = granules.first / gate_granules();
  const int first = granules.first % gate_granules() * kGranule;
  const int count = std::min((granules.end - granules.first) * kGranule,
                             experts_->gated().gate().weight().panels() - first);
  granules.first += ceil_div(count, kGranule);
  return {group, first, count};
}

PanelRange ManyChoices::down_panels(int task) const {
  if (!streams_) return down_tiling_.panels(task);
  const auto [first, end] = down_taper_[task];
  return {0, first % experts_->down().weight().panels(), end - first};
}

void ManyChoices::gate_up(int task, uint8_t* scratch, std::span<const int> experts,
                          bool among) const {
  const std::vector<Group>& groups = experts_->groups();
  for (Taper::Range left = gate_granules_of(task); left.first < left.end;) {
    const PanelRange piece = take_piece(left);
    const Group& group = groups[piece.matrix];
    if (std::ranges::binary_search(experts, group.expert) != among) continue;
    Taper::Range rest = left;
    const PanelRange next = take_piece(rest);
    const int next_expert = groups[std::min(next.matrix, group_count() - 1)].expert;
    experts_->gate_up(
        group, experts_->of_expert(group.expert, piece, scratch), scratch,
        experts_->gated().gate().start_of(experts_->of_expert(next_expert, next, scratch)));
  }
}

// Every down task reads all the hidden rows, so they are converted once, where they lie.
void ManyChoices::convert_hidden(int index, uint8_t* scratch) {
  const Group& group = experts_->groups()[index];
  const Projection& down = experts_->down();
  const std::span<uint8_t> place =
      experts_->hidden().bytes(down.encoding(), group.first, group.count);
  converted_bytes_[index] = down.convert(experts_->hidden_rows(group), scratch,
                                         std::min(place.size(), GatedProjection::kScratchBytes));
  std::copy_n(scratch, converted_bytes_[index], place.begin());
}

Prefetch ManyChoices::converted_hidden(int index) const {
  if (!converts_hidden_ || converted_bytes_[index] == 0) return {};
  const uint8_t* start = experts_->hidden_rows(experts_->groups()[index]).rows[0];
  return {start, start + converted_bytes_[index]};
}

void ManyChoices::start_sum(const PanelRange& panels, uint8_t* scratch) const {
  const LinearTerm* shared = experts_->shared();
  if (shared == nullptr) return experts_->clear_output(panels);
  const Activations& output = experts_->output();
  const int column = panels.first * kPanelRows;
  const int expert = group_count() == 0 ? 0 : experts_->groups()[0].expert;
  for (int row = 0, parts = ceil_div(experts_->rows(), Tiling::kMaxRows); parts > 0; --parts) {
    const int count = (experts_->rows() - row) / parts;
    shared->apply(panels, row, count, output.floats(row) + column, output.float_stride(), scratch,
                  experts_->down().start_of(experts_->of_expert(expert, panels, scratch)));
    row += count;
  }
}

// A task owns some output columns and goes through every expert, so each token's experts are added
// in the order of their numbers, with no buffer for each choice's result and no further stage.
void ManyChoices::down(int task, uint8_t* scratch) {
  const auto work = [&](int step, const PanelRange& panels) {
    step == 0 ? start_sum(panels, scratch) : add_group(step - 1, panels, task, scratch);
  };
  const PanelRange own = down_panels(task);
  if (streams_) {
    for (int step = 0; own.count > 0 && step <= group_count(); ++step) work(step, own);
    return;
  }
  sweep_.run(own.first / kLanePanels, ceil_div(own.first + own.count, kLanePanels),
             [&](int step, int first, int end) {
               const int last = std::min(end * kLanePanels, experts_->down().weight().panels());
               work(step, {0, first * kLanePanels, last - first * kLanePanels});
             });
}

void ManyChoices::add_group(int index, const PanelRange& panels, int task, uint8_t* scratch) const {
  const std::vector<Group>& groups = experts_->groups();
  const Projection& down = experts_->down();
  const auto in_group = [&](int number, const PanelRange& range) {
    return experts_->of_expert(groups[number].expert, range, scratch);
  };
  InputRows hidden = experts_->hidden_rows(groups[index]);
  hidden.converted = converted_hidden(index).next;
  const uint8_t* upcoming = nullptr;
  if (index + 1 < group_count()) {
    hidden.upcoming = converted_hidden(index + 1);
    upcoming = down.start_of(in_group(index + 1, panels));
  } else if (const LinearTerm* shared = experts_->shared()) {
    upcoming = shared->projection().start_of(down_panels(task + 1));
  } else {
    upcoming = down.start_of(in_group(0, down_panels(task + 1)));
  }
  const ptrdiff_t width = ptrdiff_t{panels.count} * kPanelRows;
  auto* products = reinterpret_cast<float*>(scratch + kMatmulScratchBytes);
  down.apply(in_group(index, panels), hidden, products, width, scratch, upcoming);
  for (int i = 0; i < hidden.count; ++i)
    experts_->add_choice(groups[index].first + i, products + i * width, panels);
}

Cost ManyChoices::cost(int stage, int task) const {
  const std::vector<Group>& groups = experts_->groups();
  if (stage == kEncodeRows) {
    const int rows = converts_hidden_ ? groups[task].count : 1;
    return experts_->hidden().store_cost(1.0 * rows * experts_->hidden().width());
  }
  if (stage == kGateUp) {
    Cost total;
    for (Taper::Range left = gate_granules_of(task); left.first < left.end;) {
      const PanelRange piece = take_piece(left);
      total += experts_->gated().cost(piece.count, groups[piece.matrix].count);
    }
    return total;
  }
  const int panels = down_panels(task).count;
  if (panels == 0) return {};
  return Cost::of_floats(experts_->rows() * panels * kPanelRows) + experts_->down_cost(panels);
}

}  // namespace runtime
