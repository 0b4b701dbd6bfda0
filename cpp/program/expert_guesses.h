#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <span>

#include "base/read_ahead.h"
#include "ops/feed_forward/few_choices.h"

namespace runtime {

// One worker's use of the sender's guesses at a layer's experts. Host memory would be idle while
// the sender attends, so the worker fetches meanwhile what it would read first. No result depends
// on a guess.
class ExpertGuesses {
 public:
  // Words for a layer, the likeliest first. Each is 0 until the sender writes it, once in a step:
  // an expert plus one, or else below 0.
  static constexpr size_t kMost = 16;

  ExpertGuesses() = default;
  ExpertGuesses(std::span<int32_t> words, FewChoices& experts, int worker)
      : words_(words), experts_(&experts), worker_(worker) {}

  // Does a little, and says whether there is more to do.
  bool read_ahead();
  // For one worker of the team, once the layer's rows have come.
  void hand_over();

 private:
  std::span<const int> look();
  bool may_yet_come();

  std::span<int32_t> words_;
  FewChoices* experts_ = nullptr;
  int worker_ = 0;
  int turn_ = 0;
  std::array<int, kMost> guessed_{};
  ReadAhead reads_;
  std::chrono::steady_clock::time_point first_look_;
};

}  // namespace runtime
