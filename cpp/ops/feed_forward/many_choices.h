#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ops/feed_forward/routed_experts.h"
#include "ops/feed_forward/taper.h"
#include "threads/sweep.h"

namespace runtime {

// The stages after kGroup for any number of choices, with a wait between the experts' two halves.
class ManyChoices {
 public:
  explicit ManyChoices(const RoutedExperts& experts) : experts_(&experts) {}

  void prepare(int workers);
  // Once the choices are grouped.
  void start();
  int tasks(int stage) const;
  void run(int stage, int task, uint8_t* scratch);
  Cost cost(int stage, int task) const;

  // A task of kGateUp, for the experts that are `among` these sorted ones, or the others.
  void gate_up(int task, uint8_t* scratch, std::span<const int> experts = {},
               bool among = false) const;

 private:
  int group_count() const { return static_cast<int>(experts_->groups().size()); }
  int gate_granules() const {
    return ceil_div(experts_->gated().gate().weight().panels(), GatedProjection::kGranule);
  }
  // Among those of all groups, end to end.
  Taper::Range gate_granules_of(int task) const;
  // Takes those of the first group among them, whose index stands for the matrix.
  PanelRange take_piece(Taper::Range& granules) const;
  PanelRange down_panels(int task) const;
  void convert_hidden(int index, uint8_t* scratch);
  Prefetch converted_hidden(int index) const;
  void start_sum(const PanelRange& panels, uint8_t* scratch) const;
  void down(int task, uint8_t* scratch);
  void add_group(int index, const PanelRange& panels, int task, uint8_t* scratch) const;

  const RoutedExperts* experts_;
  int workers_ = 1;
  bool streams_ = true;  // the experts have so few rows that reading them is the work
  bool converts_hidden_ = false;
  std::vector<size_t> converted_bytes_;  // that have replaced each group's hidden rows
  Taper gate_taper_;                     // these two while streaming, and the next three otherwise
  Taper down_taper_;
  Sweep sweep_;
  Tiling gate_tiling_;
  Tiling down_tiling_;
};

}  // namespace runtime
