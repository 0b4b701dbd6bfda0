#include "ops/feed_forward/flow.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "kernels/tuning.h"
#include "ops/feed_forward/gated.h"

namespace runtime {
namespace {

constexpr int kGranule = GatedProjection::kGranule;
// For each worker: what it reads during a slow GPU's turn, and its caches still hold afterwards.
constexpr size_t kDealtBytes = size_t{3} << 20;
constexpr size_t kMinPieceBytes = 12 << 10;
constexpr size_t kMaxPieceBytes = 1280 << 10;
// A worker holds two pieces at a time, so it needs more than two of each length to end with others.
constexpr int kPiecesOfALength = 3;
constexpr int kMaxHalvings = 4;  // of a kind's pieces

}  // namespace

void Flow::prepare(int most_groups, int workers) {
  workers_ = workers;
  if (std::cmp_less(groups_.size(), most_groups)) groups_ = std::vector<Counter>(most_groups);
  runs_.reserve(2 * most_groups + 1 + 3 * kMaxHalvings);
}

int Flow::granules() const { return ceil_div(extent(Kind::kGateUp).panels, kGranule); }

int Flow::turns() const {
  return static_cast<int>(ceil_div(kDealtBytes, kGranule * extent(Kind::kGateUp).panel_bytes));
}

Flow::Piece Flow::dealt(int worker, int turn) const {
  const int granule = turn * workers_ + worker;
  const int first = granule % granules() * kGranule;
  const int count = turn < turns() ? std::min(kGranule, extent(Kind::kGateUp).panels - first) : 0;
  return {Kind::kGateUp, granule / granules(), first, count};
}

int Flow::dealt_panels(int rank) const {
  return std::clamp((turns() * workers_ - rank * granules()) * kGranule, 0,
                    extent(Kind::kGateUp).panels);
}

void Flow::reset(int groups, std::span<const int> guessed) {
  guessed_ = guessed;
  const auto guesses = static_cast<int>(guessed.size());
  half_of_turns_ = ceil_div(std::min(turns(), ceil_div(guesses * granules(), workers_)), 2);
  // In the order in which their gates end.
  const auto each_group = [&](auto visit) {
    for (int rank = 0; rank < guesses; ++rank) {
      if (guessed[rank] >= 0) visit(guessed[rank], dealt_panels(rank));
    }
    for (int group = 0; group < groups; ++group) {
      if (std::ranges::count(guessed, group) == 0) visit(group, 0);
    }
  };
  const auto each_rest = [&](auto visit) {
    const auto from = [&](Kind kind, int group, int first) {
      visit(Piece{kind, group, first, extent(kind).panels - first});
    };
    each_group([&](int group, int dealt) { from(Kind::kGateUp, group, dealt); });
    from(Kind::kShared, 0, 0);
    each_group([&](int group, int /*dealt*/) { from(Kind::kDown, group, 0); });
  };
  size_t bytes = 0;
  each_rest([&](const Piece& rest) { bytes += rest.count * extent(rest.kind).panel_bytes; });
  runs_.clear();
  each_rest([&](const Piece& rest) { cut(rest, bytes); });
  queue_.left.store(runs_.empty() ? 0 : runs_.back().end, std::memory_order_relaxed);
  for (int group = 0; group < groups; ++group)
    groups_[group].left.store(extent(Kind::kGateUp).panels + 1, std::memory_order_relaxed);
}

void Flow::cut(Piece rest, size_t& bytes_left) {
  const size_t panel_bytes = extent(rest.kind).panel_bytes;
  const auto kept_for = [&](int panels) {
    return panels * panel_bytes * kPiecesOfALength * workers_;
  };
  const auto can_halve = [&](int panels) {
    return panels > kGranule && panels / 2 * panel_bytes >= kMinPieceBytes;
  };
  int panels = Tiling::kMaxPanels;
  while (panels > kMaxStreams && panels * panel_bytes > kMaxPieceBytes) panels /= 2;
  while (rest.count > 0) {
    while (can_halve(panels) && bytes_left < kept_for(panels)) panels /= 2;
    int pieces = ceil_div(rest.count, panels);
    if (can_halve(panels)) {
      const size_t spare = (bytes_left - kept_for(panels)) / (panels * panel_bytes);
      pieces = static_cast<int>(std::min<size_t>(pieces, spare + 1));
    }
    const int begin = runs_.empty() ? 0 : runs_.back().end;
    runs_.push_back({{rest.kind, rest.group, rest.first, panels}, begin, begin + pieces});
    const int taken = std::min(pieces * panels, rest.count);
    rest.first += taken;
    rest.count -= taken;
    bytes_left -= taken * panel_bytes;
  }
}

// The earlier turns have been fetched and the later ones seldom. Taking them by turns, and
// neighbours in opposite order, keeps memory busy while some workers compute from their caches.
Flow::Piece Flow::Reader::next() {
  while (looked_at_ < 2 * flow_->half_of_turns_) {
    const int turn = looked_at_ / 2 + (looked_at_ + worker_) % 2 * flow_->half_of_turns_;
    ++looked_at_;
    Piece piece = flow_->dealt(worker_, turn);
    if (piece.count == 0 || std::cmp_greater_equal(piece.group, flow_->guessed_.size())) continue;
    piece.group = flow_->guessed_[piece.group];
    if (piece.group >= 0) return piece;
  }
  const int left = flow_->queue_.left.fetch_sub(1, std::memory_order_relaxed);
  if (left <= 0) return {};
  const std::vector<Run>& runs = flow_->runs_;
  const int place = runs.back().end - left;
  while (place >= runs[run_].end) ++run_;
  Piece piece = runs[run_].first;
  piece.first += (place - runs[run_].begin) * piece.count;
  piece.count = std::min(piece.count, flow_->extent(piece.kind).panels - piece.first);
  return piece;
}

}  // namespace runtime
