#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/read_ahead.h"
#include "ops/activations.h"
#include "ops/feed_forward/flow.h"
#include "ops/feed_forward/gated.h"
#include "ops/feed_forward/linear_sum.h"
#include "ops/feed_forward/taper.h"
#include "ops/linear/projection.h"
#include "ops/op.h"
#include "threads/sweep.h"

namespace runtime {

// What some families add to plain experts. A bias is empty, or [expert][row].
struct ExpertExtras {
  std::vector<float> gate_bias;
  std::vector<float> up_bias;
  std::vector<float> down_bias;
  Glu glu;
};

// All of a layer's routed experts as one job, with the tokens grouped by expert.
class Experts : public Op {
 public:
  // `routes` is Route's output; a negative expert there is a choice that is computed elsewhere.
  // `hidden` has a row for each choice of each token. `shared` is a shared expert's last product,
  // which the routed ones are added to.
  Experts(ActivationsPtr input, ActivationsPtr routes, MatrixPtr gate, MatrixPtr up, MatrixPtr down,
          const ActivationsPtr& hidden, ActivationsPtr output, ExpertExtras extras = {},
          std::optional<LinearTerm> shared = {});

  int stages() const override { return kStageCount; }
  size_t scratch_bytes() const override { return GatedProjection::kScratchBytes; }
  void prepare(const Step& step, int workers) override;
  int tasks(int stage) const override;
  void run(const Step& step, int stage, int task, uint8_t* scratch) override;
  Cost cost(const Step& step, int stage, int task) const override;
  // Every expert is as likely as any other.
  void rehearse() override;

  int rows() const { return rows_; }
  // Before the first stage. The `borrowed` experts are read from their files in this step, which
  // takes `room_bytes` more scratch. With `in_parts`, the second stage is run through `gate_up`.
  void arrange(const std::vector<int>& borrowed, bool in_parts);
  // A task of the second stage, for the experts that are `among` these sorted ones, or the others.
  void gate_up(int task, uint8_t* scratch, std::span<const int> experts = {},
               bool among = false) const;
  size_t room_bytes() const;

  // After `prepare`: what a worker will read in its first turns, if these guesses at the step's
  // experts are right. They begin with the likeliest. There is nothing after the last turn.
  ReadAhead likely_reads(std::span<const int> guesses, int worker, int turn) const;
  // Makes that so, before the first stage. Each worker must then run the task of its own number.
  void expect(std::span<const int> guesses);

 private:
  enum Stage : uint8_t { kGroup, kGateUp, kEncodeRows, kDown, kStageCount };
  static constexpr int kLanePanels = 2;  // which divides the tiles of many rows
  // With more, stages are so long that the waits between them do not count.
  static constexpr int kMaxFlowChoices = 128;

  // Consecutive choices of one expert, at most Tiling::kMaxRows.
  struct Group {
    int expert;
    int first;
    int count;
    size_t converted_bytes = 0;  // that have replaced its hidden rows
  };

  int expert_of(int row, int choice) const;
  PanelRange of_expert(int expert, const PanelRange& panels, uint8_t* scratch) const {
    return {expert, panels.first, panels.count,
            is_borrowed_[expert] ? scratch + GatedProjection::kScratchBytes : nullptr};
  }
  void group_by_expert();
  void cut_into_tasks(int typical_rows);
  int gate_granules() const {
    return ceil_div(gated_.gate().weight().panels(), GatedProjection::kGranule);
  }
  // Among those of all groups, end to end.
  Taper::Range gate_granules_of(int task) const;
  // Takes those of the first group among them, whose index stands for the matrix.
  PanelRange take_piece(Taper::Range& granules) const;
  PanelRange down_panels(int task) const;
  void gate_up(const Group& group, const PanelRange& panels, uint8_t* scratch,
               const uint8_t* upcoming) const;
  void convert_hidden(Group& group, uint8_t* scratch) const;
  Prefetch converted_hidden(const Group& group) const;
  void start_sum(const PanelRange& panels, uint8_t* scratch) const;
  void down(int task, uint8_t* scratch);
  void add_group(size_t index, const PanelRange& panels, int task, uint8_t* scratch) const;

  // few_choices.cpp
  float* room_for_products() const;
  void start_flow();
  void follow_flow(int worker, uint8_t* scratch);
  void multiply_piece(const Flow::Piece& piece, const PanelRange& panels, uint8_t* scratch,
                      const uint8_t* upcoming);
  int summed_panels() const;
  void add_products(const PanelRange& panels) const;
  Cost flow_cost() const;

  ActivationsPtr input_;
  ActivationsPtr routes_;
  ActivationsPtr output_;
  GatedProjection gated_;
  Projection down_;
  std::optional<LinearTerm> shared_;
  int top_k_;
  Flow flow_;

  int rows_ = 0;
  int choices_ = 0;
  int workers_ = 1;
  bool streams_ = true;  // the experts have so few rows that reading them is the work
  bool converts_hidden_ = false;
  bool in_parts_ = false;
  float* products_ = nullptr;  // of each choice; set only where the step follows `flow_`
  std::vector<int> guesses_;
  std::vector<int> guessed_groups_;
  Taper gate_taper_;  // else these two while streaming, and the next three otherwise
  Taper down_taper_;
  Sweep sweep_;
  Tiling gate_tiling_;
  Tiling down_tiling_;
  std::vector<Group> groups_;
  std::vector<int> cursors_;
  std::vector<bool> is_borrowed_;
  // For each choice, in order of expert and then of token.
  std::vector<int> tokens_;
  std::vector<float> weights_;
  std::vector<const uint8_t*> gate_inputs_;
  std::vector<const uint8_t*> up_inputs_;
};

}  // namespace runtime
