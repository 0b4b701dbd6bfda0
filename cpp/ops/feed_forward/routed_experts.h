#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ops/activations.h"
#include "ops/feed_forward/gated.h"
#include "ops/feed_forward/linear_sum.h"
#include "ops/linear/projection.h"

namespace runtime {

// What some families add to plain experts. A bias is empty, or [expert][row].
struct ExpertExtras {
  std::vector<float> gate_bias;
  std::vector<float> up_bias;
  std::vector<float> down_bias;
  Glu glu;
};

// A layer's experts and their rows, with a step's choices in order of expert and then of token.
// A choice's place in that order is its slot, and the number of its hidden row.
class RoutedExperts {
 public:
  enum Stage : uint8_t { kGroup, kGateUp, kEncodeRows, kDown, kStageCount };

  // Consecutive choices of one expert, at most Tiling::kMaxRows.
  struct Group {
    int expert;
    int first;
    int count;
  };

  // As Experts takes them.
  RoutedExperts(ActivationsPtr input, ActivationsPtr routes, MatrixPtr gate, MatrixPtr up,
                MatrixPtr down, const ActivationsPtr& hidden, ActivationsPtr output,
                ExpertExtras extras, std::optional<LinearTerm> shared);

  const Activations& input() const { return *input_; }
  const Activations& routes() const { return *routes_; }
  const Activations& hidden() const { return gated_.output(); }
  const Activations& output() const { return *output_; }
  const GatedProjection& gated() const { return gated_; }
  const Projection& down() const { return down_; }
  const LinearTerm* shared() const { return shared_ ? &*shared_ : nullptr; }
  int count() const { return static_cast<int>(cursors_.size()); }
  int top_k() const { return top_k_; }

  void prepare(const Step& step);
  int rows() const { return rows_; }
  // These experts are read from their files until the next call.
  void borrow(const std::vector<int>& experts);
  void route_evenly() const;

  // Reads the routes. What follows holds from then on.
  void group();
  const std::vector<Group>& groups() const { return groups_; }
  int choices() const { return choices_; }
  int typical_rows() const {
    return ceil_div(choices_, greater(1, static_cast<int>(groups_.size())));
  }

  PanelRange of_expert(int expert, const PanelRange& panels, uint8_t* scratch) const {
    return {expert, panels.first, panels.count,
            is_borrowed_[expert] ? scratch + GatedProjection::kScratchBytes : nullptr};
  }
  void gate_up(const Group& group, const PanelRange& panels, uint8_t* scratch,
               const uint8_t* upcoming) const;
  InputRows hidden_rows(const Group& group) const {
    return {hidden().rows(down_.encoding()) + group.first, group.count};
  }
  // Each for the output's columns in these panels. `product` begins at the first of them.
  void clear_output(const PanelRange& panels) const;
  void add_choice(int slot, const float* product, const PanelRange& panels) const;
  // Of so many panels of every down product, the shared expert's too.
  Cost down_cost(int panels) const;

 private:
  int expert_of(int row, int choice) const;

  ActivationsPtr input_;
  ActivationsPtr routes_;
  ActivationsPtr output_;
  GatedProjection gated_;
  Projection down_;
  std::optional<LinearTerm> shared_;
  int top_k_;

  int rows_ = 0;
  int choices_ = 0;
  std::vector<Group> groups_;
  std::vector<int> cursors_;
  std::vector<bool> is_borrowed_;
  // For each slot.
  std::vector<int> tokens_;
  std::vector<float> weights_;
  std::vector<const uint8_t*> gate_inputs_;
  std::vector<const uint8_t*> up_inputs_;
};

}  // namespace runtime
