#include "program/expert_guesses.h"

#include <atomic>

namespace runtime {

bool ExpertGuesses::read_ahead() {
  if (reads_.step()) return true;
  if (experts_ == nullptr) return false;
  const std::span<const int> guessed = look();
  if (guessed.empty()) return may_yet_come();
  reads_ = experts_->likely_reads(guessed, worker_, turn_);
  const bool has_more = reads_.step();
  turn_ += has_more ? 1 : 0;
  return has_more;
}

void ExpertGuesses::hand_over() {
  if (experts_ != nullptr) experts_->expect(look());
}

std::span<const int> ExpertGuesses::look() {
  size_t count = 0;
  for (; count < kMost; ++count) {
    const int32_t word = std::atomic_ref(words_[count]).load(std::memory_order_relaxed);
    if (word <= 0) break;
    guessed_[count] = word - 1;
  }
  return {guessed_.data(), count};
}

// They follow the rows of the layer before, which ends at once if the sender has all its experts.
bool ExpertGuesses::may_yet_come() {
  constexpr std::chrono::microseconds kPatience(50);
  const auto now = std::chrono::steady_clock::now();
  if (first_look_ == decltype(now){}) first_look_ = now;
  return now - first_look_ < kPatience &&
         std::atomic_ref(words_[0]).load(std::memory_order_relaxed) >= 0;
}

}  // namespace runtime
