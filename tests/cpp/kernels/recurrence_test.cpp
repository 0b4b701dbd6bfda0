#include <cmath>
#include <vector>

#include "support/numbers.h"
#include "support/tiers.h"

namespace runtime {
namespace {

SUITE_ON_EVERY_TIER(RecurrenceTest);

TEST_P(RecurrenceTest, ConvolvesRowsThatLieApart) {
  constexpr int kTaps = 3, kWidth = 64, kStride = 100;
  Random random;
  const Row rows = random.row((kTaps - 1) * kStride + kWidth, 3);
  const Row weights = random.row(kTaps * kWidth);
  Row sums(kWidth);
  for (int i = 0; i < kTaps * kWidth; ++i)
    sums[i % kWidth] += rows[i / kWidth * kStride + i % kWidth] * weights[i];
  std::vector<float> out(kWidth);
  tier().convolve(to_floats(rows).data(), kStride, to_floats(weights).data(), nullptr, kTaps,
                  kWidth, out.data());
  EXPECT_LE(relative_error({out.begin(), out.end()}, gated(sums, Row(kWidth, 1))), kFloatNoise);
}

TEST_P(RecurrenceTest, DeltaRuleMatchesFloat64WhereverItIsCut) {
  constexpr int kTokens = 9, kKeys = 32, kValues = 96, kStride = 2 * kKeys + kValues;
  constexpr float kDecay = 0.875F, kRate = 0.5F;
  const Row rows = Random().row(kTokens * kStride, 0.25);
  Table columns(kValues, Row(kKeys));
  Row expected;
  for (int first = 0; first < kTokens * kStride; first += kStride) {
    const Row key = part_of(rows, first + kKeys, kKeys);
    for (int i = 0; i < kValues; ++i) {
      const Row decayed = plus({}, columns[i], kDecay);
      columns[i] = plus(decayed, key, kRate * (rows[first + 2 * kKeys + i] - dot(decayed, key)));
      expected.push_back(dot(columns[i], part_of(rows, first, kKeys)));
    }
  }

  const std::vector<float> inputs = to_floats(rows);
  const std::vector<float> decays(kTokens, kDecay);
  const std::vector<float> rates(kTokens, kRate);
  const auto in_pieces_of = [&](int count) {
    std::vector<float> state(size_t{kKeys} * kValues);
    std::vector<float> out(size_t{kTokens} * kValues);
    for (size_t token = 0; token < kTokens; token += count) {
      tier().delta_rule({&inputs[token * kStride], decays.data(), rates.data(), count, kKeys,
                         kValues, state.data(), &out[token * kValues]});
    }
    return Row(out.begin(), out.end());
  };
  EXPECT_LE(relative_error(in_pieces_of(kTokens), expected), kFloatNoise);
  EXPECT_EQ(in_pieces_of(3), in_pieces_of(kTokens));
  EXPECT_EQ(in_pieces_of(1), in_pieces_of(kTokens));
}

TEST_P(RecurrenceTest, GuessesGiveTheirResultsAndLeaveTheState) {
  constexpr int kTokens = 7, kKeys = 32, kValues = 96, kStride = 2 * kKeys + kValues;
  Random random;
  const std::vector<float> inputs = to_floats(random.row(kTokens * kStride, 0.25));
  const std::vector<float> start = to_floats(random.row(kKeys * kValues));
  const std::vector<float> factors(kTokens, 0.75F);
  std::vector<float> spare(size_t{kKeys} * kStateStrip);
  for (const bool scans : {false, true}) {
    // The state, and the results.
    const auto run = [&](int count, const Draft& draft) {
      std::vector<float> state = start;
      std::vector<float> out(size_t{kTokens} * kValues);
      if (scans) {
        tier().selective_scan({inputs.data(), kStride, factors.data(), factors.data(), 1, count,
                               kKeys, kValues, state.data(), out.data(), draft});
      } else {
        tier().delta_rule({inputs.data(), factors.data(), factors.data(), count, kKeys, kValues,
                           state.data(), out.data(), false, draft});
      }
      return std::pair(state, Row(out.begin(), out.end()));
    };
    const Row plain = run(kTokens, {}).second;
    for (const auto& [replayed, drafted] : {std::pair(0, 1), {2, 4}, {3, 0}, {0, kTokens}}) {
      const auto [state, out] = run(kTokens, {replayed, drafted, spare.data()});
      EXPECT_EQ(state, run(kTokens - drafted, {}).first);
      const int wanted = (kTokens - replayed) * kValues;
      EXPECT_EQ(part_of(out, replayed * kValues, wanted),
                part_of(plain, replayed * kValues, wanted));
    }
  }
}

TEST_P(RecurrenceTest, EachChannelDecaysAtItsOwnRate) {
  constexpr int kTokens = 6, kKeys = 32, kValues = 64, kStride = 2 * kKeys + kValues;
  Random random;
  const Row rows = random.row(kTokens * kStride, 0.25);
  const Table logits = random.table(kTokens, kKeys, 6);
  const Row biases = random.row(kKeys);
  const std::vector<float> inputs = to_floats(rows);
  const std::vector<float> rates(kTokens, 0.5F);
  for (const DecayRule rule : {DecayRule{-0.5F, 0}, DecayRule{-1.5F, -5}}) {
    Table columns(kValues, Row(kKeys));
    Row expected;
    std::vector<float> decays(size_t{kTokens} * 2 * kKeys);
    for (int token = 0, first = 0; token < kTokens; ++token, first += kStride) {
      tier().channel_decays(to_floats(logits[token]).data(), to_floats(biases).data(), rule,
                            &inputs[first + kKeys], kKeys, &decays[size_t{2} * kKeys * token]);
      const Row key = part_of(rows, first + kKeys, kKeys);
      for (int i = 0; i < kValues; ++i) {
        for (int c = 0; c < kKeys; ++c) {
          const double x = logits[token][c] + biases[c];
          columns[i][c] *= std::exp(rule.bound < 0 ? rule.bound / (1 + std::exp(rule.scale * x))
                                                   : rule.scale * std::log1p(std::exp(x)));
        }
        const double change = (rows[first + 2 * kKeys + i] - dot(columns[i], key)) / 2;
        columns[i] = plus(columns[i], key, change);
        expected.push_back(dot(columns[i], part_of(rows, first, kKeys)));
      }
    }
    const auto in_pieces_of = [&](int count) {
      std::vector<float> state(size_t{kKeys} * kValues);
      std::vector<float> out(size_t{kTokens} * kValues);
      for (size_t token = 0; token < kTokens; token += count) {
        tier().delta_rule({&inputs[token * kStride], &decays[token * 2 * kKeys], rates.data(),
                           count, kKeys, kValues, state.data(), &out[token * kValues], true});
      }
      return Row(out.begin(), out.end());
    };
    EXPECT_LE(relative_error(in_pieces_of(kTokens), expected), kFloatNoise);
    EXPECT_EQ(in_pieces_of(1), in_pieces_of(kTokens));
  }
}

}  // namespace
}  // namespace runtime
