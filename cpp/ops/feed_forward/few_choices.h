#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/read_ahead.h"
#include "ops/feed_forward/flow.h"
#include "ops/feed_forward/routed_experts.h"

namespace runtime {

// The stages after kGroup in a step with few choices. Both halves of the experts are kGateUp, whose
// workers follow a Flow, and kDown adds the choices' products.
class FewChoices {
 public:
  explicit FewChoices(const RoutedExperts& experts);

  void prepare(int workers);
  // After `prepare`: what a worker will read in its first turns, if these guesses at the step's
  // experts are right. They begin with the likeliest. There is nothing after the last turn.
  ReadAhead likely_reads(std::span<const int> guesses, int worker, int turn) const;
  // Makes that so, before `start`. Each worker must then run the task of its own number.
  void expect(std::span<const int> guesses);

  // Once the choices are grouped. False if they are too many, or their products have no room.
  bool start();
  int tasks(int stage) const;
  void run(int stage, int task, uint8_t* scratch);
  Cost cost(int stage, int task) const;

 private:
  float* room_for_products() const;
  void follow_flow(int worker, uint8_t* scratch);
  void multiply_piece(const Flow::Piece& piece, const PanelRange& panels, uint8_t* scratch,
                      const uint8_t* upcoming);
  int panels_in_a_sum() const;
  PanelRange summed_panels(int task) const;
  void add_products(const PanelRange& panels) const;

  const RoutedExperts* experts_;
  Flow flow_;
  int workers_ = 1;
  float* products_ = nullptr;  // for each slot, a row like the output's
  std::vector<int> guesses_;
  std::vector<int> guessed_groups_;
};

}  // namespace runtime
