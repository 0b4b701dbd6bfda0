#include "program/expert_queue.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <stdexcept>
#include <thread>

#include "ops/feed_forward/experts.h"
#include "support/precision.h"
#include "support/rig.h"
#include "support/weights.h"

namespace runtime {
namespace {

constexpr int kCapacity = 5;
constexpr int kExperts = 4;
constexpr int kUsed = 2;
constexpr int kWidth = 520;  // past one piece of the shards' sum
constexpr int kInner = 72;
constexpr int kHiddenRows = 3 * kUsed * 7;  // with room for the products of two rows, not of five
constexpr int kLayers = 3;
constexpr std::chrono::seconds kPatient(60);

// A queue with a shard of every layer on each team, and the sender's side of its mailbox.
class Exchange {
 public:
  explicit Exchange(const std::vector<int>& team_sizes, bool spin = false)
      : rig_(select_kernels(""), team_sizes, spin) {
    for (int layer = 0; layer < kLayers; ++layer) {
      for (int team = 0; team < rig_.pool()->teams(); ++team)
        layers_[layer].push_back(new_shard(layer, team));
    }
  }

  Mailbox mailbox() { return {posted_, answered_, inputs_, routes_, results_, guesses_}; }
  ExpertQueue queue(Mailbox mailbox) const {
    return {rig_.pool(), std::vector(rig_.pool()->teams(), rig_.arena()), layers_, mailbox};
  }
  void start_again() {
    posted_.assign(kCapacity, answered_[0] = 0);
    std::ranges::fill(guesses_, 0);
  }
  void guess(int layer, const std::vector<int>& words) {
    for (size_t rank = 0; rank < words.size(); ++rank)
      std::atomic_ref(guesses_[layer * ExpertGuesses::kMost + rank]).store(words[rank]);
  }
  bool has_answer(int layer) {
    return std::atomic_ref(answered_[0]).load(std::memory_order_acquire) > layer;
  }

  // Posts a random row, and returns the answer that it should get. Some choices are not the CPU's.
  Row post(int layer, int row) {
    const Row x = random_.row(kWidth);
    const Row picks = {row % 2 == 1 ? -1.0 : random_.below(2), 2.0 + random_.below(2)};
    const Row weights = random_.row(kUsed);
    std::ranges::copy(to_floats(x), inputs_.begin() + ptrdiff_t{row} * kWidth);
    std::ranges::copy(to_floats(joined(picks, weights)),
                      routes_.begin() + ptrdiff_t{row} * 2 * kUsed);
    std::atomic_ref(posted_[row]).store(layer + 1, std::memory_order_release);

    Row sum;
    for (const auto& [gate, up, down] : weights_[layer]) {
      for (int choice = picks[0] < 0 ? 1 : 0; choice < kUsed; ++choice) {
        const auto expert = static_cast<size_t>(picks[choice]);
        const Row hidden = gated(times(gate.values[expert], x), times(up.values[expert], x));
        sum = plus(sum, times(down.values[expert], hidden), weights[choice]);
      }
    }
    return sum;
  }

  Row answer(ptrdiff_t row) const {
    return {results_.begin() + row * kWidth, results_.begin() + (row + 1) * kWidth};
  }

 private:
  struct Trio {
    Weights gate, up, down;
  };

  ExpertShard new_shard(int layer, int team) {
    const auto stack = [&](int rows, int columns) {
      return random_weights("F32", {kExperts, rows, columns, 0}, random_);
    };
    const auto rows = [&](int capacity, int width) {
      return rig_.rows(capacity, width, {}, RowSet::kOutputs);
    };
    weights_[layer].push_back(
        {stack(kInner, kWidth), stack(kInner, kWidth), stack(kWidth, kInner)});
    const auto& [gate, up, down] = weights_[layer].back();
    return {team, std::make_shared<Experts>(rows(kCapacity, kWidth), rows(kCapacity, 2 * kUsed),
                                            gate.matrix, up.matrix, down.matrix,
                                            rows(kHiddenRows, kInner), rows(kCapacity, kWidth))};
  }

  Rig rig_;
  Random random_;
  std::vector<Trio> weights_[kLayers];
  std::vector<ExpertQueue::Layer> layers_{kLayers};
  std::vector<int32_t> posted_ = std::vector<int32_t>(kCapacity);
  std::vector<int32_t> answered_ = {0};
  std::vector<float> inputs_ = std::vector<float>(size_t{kCapacity} * kWidth);
  std::vector<float> routes_ = std::vector<float>(size_t{kCapacity} * 2 * kUsed);
  std::vector<float> results_ = std::vector<float>(size_t{kCapacity} * kWidth, NAN);
  std::vector<int32_t> guesses_ = std::vector<int32_t>(kLayers * ExpertGuesses::kMost);
};

// Three products in a row, the last of a hidden row that may nearly cancel.
constexpr double kTolerance = 16 * kFloatNoise;

TEST(ExpertQueueTest, AnswersEachLayerOfASenderOnAnotherThread) {
  for (const std::vector<int>& teams : {std::vector{1}, {3}, {2, 1, 2}}) {
    Exchange exchange(teams);
    ExpertQueue queue = exchange.queue(exchange.mailbox());
    for (const int rows : {1, kCapacity, 2, 1}) {
      exchange.start_again();
      const std::jthread sender([&] {
        for (int layer = 0; layer < kLayers; ++layer) {
          Table expected(rows);
          for (int row = rows - 1; row >= 0; --row) expected[row] = exchange.post(layer, row);
          while (!exchange.has_answer(layer)) std::this_thread::yield();
          for (int row = 0; row < rows; ++row)
            EXPECT_LE(relative_error(exchange.answer(row), expected[row]), kTolerance);
        }
      });
      EXPECT_EQ(queue.serve(0, kLayers, rows, kPatient), kLayers);
    }
    EXPECT_GT(queue.take_busy_seconds(), 0);
    EXPECT_EQ(queue.take_busy_seconds(), 0);
  }
}

TEST(ExpertQueueTest, NoGuessChangesAnAnswer) {
  const auto answers = [](const std::vector<int>& teams, const std::vector<int>& words) {
    Exchange exchange(teams, true);
    ExpertQueue queue = exchange.queue(exchange.mailbox());
    Table found;
    for (const int rows : {1, 2, kCapacity}) {
      exchange.start_again();
      const std::jthread sender([&] {
        for (int layer = 0; layer < kLayers; ++layer) {
          for (int row = 0; row < rows; ++row) exchange.post(layer, row);
          if (layer + 1 < kLayers) exchange.guess(layer + 1, words);
          while (!exchange.has_answer(layer)) std::this_thread::yield();
          found.push_back(exchange.answer(rows - 1));
        }
      });
      EXPECT_EQ(queue.serve(0, kLayers, rows, kPatient), kLayers);
    }
    return found;
  };
  for (const std::vector<int>& teams : {std::vector{1}, {3}, {2, 1}}) {
    const Table unguessed = answers(teams, {-1});
    // Often right, repeated, too many, and no expert at all.
    for (const std::vector<int>& words : {std::vector{3, 1}, {4, 4}, {2, 3, 1, 4}, {1 << 30, 3}})
      EXPECT_EQ(answers(teams, words), unguessed) << words[0];
  }
}

TEST(ExpertQueueTest, GivesUpOnAMissingRowAndCanResume) {
  constexpr std::chrono::milliseconds kBrief(2);
  Exchange exchange({2, 2});
  ExpertQueue queue = exchange.queue(exchange.mailbox());
  exchange.post(0, 0);
  EXPECT_EQ(queue.serve(0, kLayers, 2, kBrief), 0);
  EXPECT_FALSE(exchange.has_answer(0));

  const Row expected = exchange.post(0, 1);
  EXPECT_EQ(queue.serve(0, kLayers, 2, kBrief), 1);
  EXPECT_TRUE(exchange.has_answer(0));
  EXPECT_FALSE(exchange.has_answer(1));
  EXPECT_LE(relative_error(exchange.answer(1), expected), kTolerance);
}

TEST(ExpertQueueTest, RefusesWhatItsMailboxCannotHold) {
  Exchange exchange({1});
  Mailbox small = exchange.mailbox();
  small.results = small.results.subspan(1);
  EXPECT_THROW(exchange.queue(small), std::invalid_argument);
  small = exchange.mailbox();
  small.guesses = small.guesses.subspan(1);
  EXPECT_THROW(exchange.queue(small), std::invalid_argument);

  ExpertQueue queue = exchange.queue(exchange.mailbox());
  EXPECT_THROW(queue.serve(0, kLayers, kCapacity + 1, kPatient), std::invalid_argument);
  EXPECT_THROW(queue.serve(0, kLayers, 0, kPatient), std::invalid_argument);
  EXPECT_THROW(queue.serve(0, kLayers + 1, 1, kPatient), std::invalid_argument);
}

}  // namespace
}  // namespace runtime
