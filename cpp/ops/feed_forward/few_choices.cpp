// The experts of a step with few choices. Both halves are one stage, whose workers follow a Flow,
// and another stage adds the choices' products.
#include <algorithm>
#include <thread>

#include "ops/feed_forward/experts.h"

namespace runtime {

// They go to the hidden rows that the step leaves unused.
float* Experts::room_for_products() const {
  const Activations& hidden = gated_.output();
  if (choices_ >= hidden.capacity()) return nullptr;
  const std::span<uint8_t> room =
      hidden.bytes(down_.encoding(), choices_, hidden.capacity() - choices_);
  const bool fits = choices_ * output_->float_stride() * sizeof(float) <= room.size();
  return fits ? reinterpret_cast<float*>(room.data()) : nullptr;
}

void Experts::expect(std::span<const int> guesses) {
  guesses_.assign(guesses.begin(), guesses.begin() + std::min<size_t>(guesses.size(), top_k_));
}

ReadAhead Experts::likely_reads(std::span<const int> guesses, int worker, int turn) const {
  const Flow::Piece piece = flow_.dealt(worker, turn);
  if (piece.group >= std::min<int>(top_k_, static_cast<int>(guesses.size()))) return ReadAhead();
  const int expert = guesses[piece.group];
  const bool exists = expert >= 0 && std::cmp_less(expert, cursors_.size());
  return exists ? gated_.weights({expert, piece.first, piece.count}) : ReadAhead();
}

void Experts::start_flow() {
  guessed_groups_.clear();
  for (const int expert : guesses_) {
    const auto found = std::ranges::find(groups_, expert, &Group::expert);
    const auto group = static_cast<int>(found - groups_.begin());
    const bool is_new = found != groups_.end() && std::ranges::count(guessed_groups_, group) == 0;
    guessed_groups_.push_back(is_new ? group : -1);
  }
  flow_.reset(static_cast<int>(groups_.size()), guessed_groups_);
}

// A worker claims its next piece early, so that it is fetched during the end of this one.
void Experts::follow_flow(int worker, uint8_t* scratch) {
  const auto panels_of = [&](const Flow::Piece& piece) {
    const PanelRange panels{0, piece.first, piece.count};
    if (piece.kind == Flow::Kind::kShared) return panels;
    return of_expert(groups_[piece.group].expert, panels, scratch);
  };
  const auto start_of = [&](const Flow::Piece& piece) {
    if (piece.kind == Flow::Kind::kShared) return shared_->projection().start_of(panels_of(piece));
    return (piece.kind == Flow::Kind::kDown ? down_ : gated_.gate()).start_of(panels_of(piece));
  };
  Flow::Reader reader(flow_, worker);
  for (Flow::Piece piece = reader.next(), next; piece.count > 0; piece = next) {
    next = reader.next();
    multiply_piece(piece, panels_of(piece), scratch, start_of(next.count > 0 ? next : piece));
  }
}

void Experts::multiply_piece(const Flow::Piece& piece, const PanelRange& panels, uint8_t* scratch,
                             const uint8_t* upcoming) {
  const ptrdiff_t stride = output_->float_stride();
  const int column = piece.first * kPanelRows;
  if (shared_ && piece.kind == Flow::Kind::kShared) {
    shared_->apply(panels, 0, rows_, output_->floats(0) + column, stride, scratch, upcoming);
    return;
  }
  const Group& group = groups_[piece.group];
  const Activations& hidden = gated_.output();
  if (piece.kind == Flow::Kind::kGateUp) {
    gate_up(group, panels, scratch, upcoming);
    flow_.end(piece, [&] {
      for (int row = 0; row < group.count; ++row) hidden.finish_row(group.first + row);
    });
    return;
  }
  ReadAhead ahead(down_.memory_of(panels));
  while (!flow_.is_ready(piece.group)) {
    if (!ahead.step()) std::this_thread::yield();
  }
  down_.apply(panels, {hidden.rows(down_.encoding()) + group.first, group.count},
              products_ + group.first * stride + column, stride, scratch, upcoming);
}

int Experts::summed_panels() const {
  constexpr int kMinPanels = 8;
  return std::max(kMinPanels, ceil_div(down_.weight().panels(), workers_));
}

// In the order of the experts' numbers, as with many choices.
void Experts::add_products(const PanelRange& panels) const {
  const int column = panels.first * kPanelRows;
  const int count = panels.count * kPanelRows;
  for (int row = 0; !shared_ && row < rows_; ++row)
    std::fill_n(output_->floats(row) + column, count, 0.0F);
  for (int slot = 0; slot < choices_; ++slot) {
    output_->kernels().add_scaled(products_ + slot * output_->float_stride() + column,
                                  weights_[slot], count, output_->floats(tokens_[slot]) + column);
  }
}

// The queue is taken to divide evenly.
Cost Experts::flow_cost() const {
  const int panels = down_.weight().panels();
  Cost total{.shared_bytes = 1.0 * sizeof(float) * choices_ * panels * kPanelRows};
  if (shared_) total += shared_->projection().cost(panels, rows_);
  for (const Group& group : groups_) {
    total += gated_.cost(gated_.gate().weight().panels(), group.count);
    total += down_.cost(panels, group.count);
  }
  return total * (1.0 / workers_);
}

}  // namespace runtime
