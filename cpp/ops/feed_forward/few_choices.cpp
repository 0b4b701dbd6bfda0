#include "ops/feed_forward/few_choices.h"

#include <algorithm>
#include <thread>

namespace runtime {
namespace {

using enum RoutedExperts::Stage;
using Group = RoutedExperts::Group;

// With more, stages are so long that the waits between them do not count.
constexpr int kMaxChoices = 128;

Flow::Extent extent_of(const Projection& projection) {
  return {projection.weight().panels(), projection.weight().layout().panel_bytes};
}

}  // namespace

FewChoices::FewChoices(const RoutedExperts& experts)
    : experts_(&experts),
      flow_(
          {experts.gated().gate().weight().panels(), experts.gated().panel_bytes()},
          experts.shared() != nullptr ? extent_of(experts.shared()->projection()) : Flow::Extent{},
          extent_of(experts.down())) {
  guesses_.reserve(experts.top_k());
  guessed_groups_.reserve(experts.top_k());
}

void FewChoices::prepare(int workers) {
  workers_ = workers;
  flow_.prepare(std::min(experts_->rows() * experts_->top_k(), kMaxChoices), workers);
  guesses_.clear();
}

ReadAhead FewChoices::likely_reads(std::span<const int> guesses, int worker, int turn) const {
  const Flow::Piece piece = flow_.dealt(worker, turn);
  if (piece.group >= std::min(experts_->top_k(), static_cast<int>(guesses.size())))
    return ReadAhead();
  const int expert = guesses[piece.group];
  const bool exists = expert >= 0 && expert < experts_->count();
  return exists ? experts_->gated().weights({expert, piece.first, piece.count}) : ReadAhead();
}

void FewChoices::expect(std::span<const int> guesses) {
  guesses_.assign(guesses.begin(),
                  guesses.begin() + std::min<size_t>(guesses.size(), experts_->top_k()));
}

bool FewChoices::start() {
  if (experts_->rows() * experts_->top_k() > kMaxChoices ||
      experts_->typical_rows() > Tiling::kStreamingRows)
    return false;
  products_ = room_for_products();
  if (products_ == nullptr) return false;
  const std::vector<Group>& groups = experts_->groups();
  guessed_groups_.clear();
  for (const int expert : guesses_) {
    const auto found = std::ranges::find(groups, expert, &Group::expert);
    const auto group = static_cast<int>(found - groups.begin());
    const bool is_new = found != groups.end() && std::ranges::count(guessed_groups_, group) == 0;
    guessed_groups_.push_back(is_new ? group : -1);
  }
  flow_.reset(static_cast<int>(groups.size()), guessed_groups_);
  return true;
}

// They go to the hidden rows that the step leaves unused.
float* FewChoices::room_for_products() const {
  const Activations& hidden = experts_->hidden();
  const int choices = experts_->choices();
  if (choices >= hidden.capacity()) return nullptr;
  const std::span<uint8_t> room =
      hidden.bytes(experts_->down().encoding(), choices, hidden.capacity() - choices);
  const bool fits = choices * experts_->output().float_stride() * sizeof(float) <= room.size();
  return fits ? reinterpret_cast<float*>(room.data()) : nullptr;
}

int FewChoices::tasks(int stage) const {
  if (stage == kDown) return ceil_div(experts_->down().weight().panels(), panels_in_a_sum());
  return stage == kGateUp && (experts_->shared() != nullptr || experts_->choices() > 0) ? workers_
                                                                                        : 0;
}

void FewChoices::run(int stage, int task, uint8_t* scratch) {
  stage == kGateUp ? follow_flow(task, scratch) : add_products(summed_panels(task));
}

// A worker claims its next piece early, so that it is fetched during the end of this one.
void FewChoices::follow_flow(int worker, uint8_t* scratch) {
  const auto panels_of = [&](const Flow::Piece& piece) {
    const PanelRange panels{0, piece.first, piece.count};
    if (piece.kind == Flow::Kind::kShared) return panels;
    return experts_->of_expert(experts_->groups()[piece.group].expert, panels, scratch);
  };
  const auto start_of = [&](const Flow::Piece& piece) {
    if (piece.kind == Flow::Kind::kShared)
      return experts_->shared()->projection().start_of(panels_of(piece));
    return (piece.kind == Flow::Kind::kDown ? experts_->down() : experts_->gated().gate())
        .start_of(panels_of(piece));
  };
  Flow::Reader reader(flow_, worker);
  for (Flow::Piece piece = reader.next(), next; piece.count > 0; piece = next) {
    next = reader.next();
    multiply_piece(piece, panels_of(piece), scratch, start_of(next.count > 0 ? next : piece));
  }
}

void FewChoices::multiply_piece(const Flow::Piece& piece, const PanelRange& panels,
                                uint8_t* scratch, const uint8_t* upcoming) {
  const Activations& output = experts_->output();
  const ptrdiff_t stride = output.float_stride();
  const int column = piece.first * kPanelRows;
  if (piece.kind == Flow::Kind::kShared) {
    experts_->shared()->apply(panels, 0, experts_->rows(), output.floats(0) + column, stride,
                              scratch, upcoming);
    return;
  }
  const Group& group = experts_->groups()[piece.group];
  if (piece.kind == Flow::Kind::kGateUp) {
    experts_->gate_up(group, panels, scratch, upcoming);
    flow_.end(piece, [&] {
      for (int row = 0; row < group.count; ++row) experts_->hidden().finish_row(group.first + row);
    });
    return;
  }
  ReadAhead ahead(experts_->down().memory_of(panels));
  while (!flow_.is_ready(piece.group)) {
    if (!ahead.step()) std::this_thread::yield();
  }
  experts_->down().apply(panels, experts_->hidden_rows(group),
                         products_ + group.first * stride + column, stride, scratch, upcoming);
}

int FewChoices::panels_in_a_sum() const {
  constexpr int kMinPanels = 8;
  return std::max(kMinPanels, ceil_div(experts_->down().weight().panels(), workers_));
}

PanelRange FewChoices::summed_panels(int task) const {
  const int first = task * panels_in_a_sum();
  return {0, first, std::min(panels_in_a_sum(), experts_->down().weight().panels() - first)};
}

// In the order of the experts' numbers, as with many choices.
void FewChoices::add_products(const PanelRange& panels) const {
  if (experts_->shared() == nullptr) experts_->clear_output(panels);
  const float* product = products_ + ptrdiff_t{panels.first} * kPanelRows;
  for (int slot = 0; slot < experts_->choices(); ++slot)
    experts_->add_choice(slot, product + slot * experts_->output().float_stride(), panels);
}

// The queue is taken to divide evenly.
Cost FewChoices::cost(int stage, int task) const {
  if (stage == kDown) {
    const int rows = experts_->rows() + experts_->choices();
    return Cost::of_floats(rows * summed_panels(task).count * kPanelRows);
  }
  const GatedProjection& gated = experts_->gated();
  Cost total = experts_->down_cost(experts_->down().weight().panels());
  for (const Group& group : experts_->groups())
    total += gated.cost(gated.gate().weight().panels(), group.count);
  return total * (1.0 / workers_);
}

}  // namespace runtime
