// Linear, the gated MLP, routing and the experts.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/feed_forward/experts.h"
#include "ops/feed_forward/route.h"
#include "ops/linear/linear.h"
#include "support/encoded.h"
#include "support/rig.h"
#include "support/tiers.h"
#include "support/weights.h"

namespace runtime {
namespace {

// One for each input encoding.
constexpr const char* kFormats[] = {"F32", "BF16", "Q4_K", "W8A8"};
constexpr int kPastOneTile = Tiling::kMaxRows + 19;

SUITE_ON_EVERY_TIER(FeedForwardTest);

TEST_P(FeedForwardTest, LinearMatchesFloat64OnAnyNumberOfWorkers) {
  const Rig one(tier());
  const Rig three(tier(), {3});
  for (const char* format : kFormats) {
    for (const auto& [tokens, width] : {std::pair{1, 1001}, {7, 147}, {kPastOneTile, 21}}) {
      Random random;
      const Weights weight = random_weights(format, {1, width, 64, 0}, random);
      const Row bias = random.row(width);
      const Table x = random.codes(tokens, 64);
      const auto run = [&](const Rig& rig) {
        const auto output = rig.rows(x.size(), bias.size());
        rig.run(OpPtr(new Linear(rig.holding(x, {format}), weight.matrix, to_floats(bias), output)),
                x.size());
        return read_rows(*output, x.size());
      };
      Table expected;
      for (const Row& row : x) expected.push_back(plus(times(weight.values[0], row), bias));
      const Table result = run(one);
      EXPECT_LE(worst_error(result, expected), kFloatNoise + tile_noise(tier(), format, tokens))
          << format << tokens;
      EXPECT_LE(worst_error(run(three), result), batch_noise(tier(), format, 1))
          << format << tokens;
    }
  }
}

TEST_P(FeedForwardTest, GatedActivationWritesEveryEncoding) {
  const Rig rig(tier(), {2});
  for (const char* format : kFormats) {
    for (const auto& [tokens, width] : {std::pair{1, 301}, {9, 147}, {kPastOneTile, 40}}) {
      Random random;
      const Weights gate = random_weights(format, {1, width, 32, 0}, random);
      const Weights up = random_weights("F16", {1, width, 32, 0}, random);
      const Table biases = random.table(2, width);
      const Table x = random.codes(tokens, 32);
      const auto output = rig.rows(tokens, width, {"Q8_0"});
      rig.run(OpPtr(new GatedActivation(rig.holding(x, {format}), gate.matrix, to_floats(biases[0]),
                                        up.matrix, to_floats(biases[1]), output)),
              tokens);

      const Table result = read_rows(*output, tokens);
      Table expected;
      for (const Row& row : x) {
        expected.push_back(gated(plus(times(gate.values[0], row), biases[0]),
                                 plus(times(up.values[0], row), biases[1])));
      }
      EXPECT_LE(worst_error(result, expected), 2 * kFloatNoise + tile_noise(tier(), format, tokens))
          << format;
      const auto last = encoded(tier(), Encoding::kQ8, result.back());
      EXPECT_EQ(decoded(Encoding::kQ8, output->rows(Encoding::kQ8)[tokens - 1], padded(width)),
                decoded(Encoding::kQ8, last.get(), padded(width)));
    }
  }
}

// Indices from the largest value down, the earlier first among equals.
std::vector<int> ranking(const Row& values) {
  std::vector<int> order(values.size());
  for (int i = 0; std::cmp_less(i, values.size()); ++i) {
    int rank = 0;
    for (int j = 0; std::cmp_less(j, values.size()); ++j) {
      rank += values[j] > values[i] || (values[j] == values[i] && j < i);
    }
    order[rank] = i;
  }
  return order;
}

Row reference_route(const Row& logits, const RoutingRule& rule) {
  Row scores;
  for (const double x : logits) {
    const double each[] = {std::exp(x), 1 / (1 + std::exp(-x)), std::sqrt(std::log1p(std::exp(x)))};
    scores.push_back(each[static_cast<int>(rule.scoring)]);
  }
  if (rule.scoring == Scoring::kSoftmax)
    scores = plus({}, scores, 1 / std::reduce(scores.begin(), scores.end()));
  Row ranks = rule.bias.empty() ? scores : plus(scores, Row(rule.bias.begin(), rule.bias.end()));

  const int size = static_cast<int>(logits.size()) / rule.groups;
  Row group_ranks(rule.groups);
  for (int group = 0; group < rule.groups; ++group) {
    const Row members = part_of(ranks, group * size, size);
    for (int i = 0; i < std::min(size, rule.group_rank); ++i) {
      group_ranks[group] += members[ranking(members)[i]];
    }
  }
  for (int i = rule.top_groups; i < rule.groups; ++i) {
    std::fill_n(ranks.begin() + ranking(group_ranks)[i] * size, size, -HUGE_VAL);
  }

  const std::vector<int> order = ranking(ranks);
  Row weights(rule.top_k);
  for (int i = 0; i < rule.top_k; ++i) weights[i] = scores[order[i]];
  const double total = rule.normalize ? std::reduce(weights.begin(), weights.end()) : 1;
  return joined({order.begin(), order.begin() + rule.top_k}, plus({}, weights, rule.scale / total));
}

Table route(const Rig& rig, const Table& logits, const RoutingRule& rule) {
  const auto output = rig.rows(logits.size(), 2 * rule.top_k);
  rig.run(OpPtr(new Route(rig.holding(logits), rule, output)), logits.size());
  return read_rows(*output, logits.size());
}

TEST_P(FeedForwardTest, RouteFollowsEveryRule) {
  const Rig rig(tier());
  Random random;
  Table logits = random.table(10, 24, 3);
  logits.push_back(Row(24));
  const std::vector<float> biases[] = {{}, to_floats(random.row(24, 0.5))};
  // Groups, groups used, group rank.
  constexpr int kGroupings[][3] = {{1, 1, 2}, {4, 2, 1}, {4, 2, 2}, {8, 1, 2}, {24, 5, 2}};
  for (const auto& [groups, top_groups, group_rank] : kGroupings) {
    for (int variant = 0; variant < 12; ++variant) {
      const RoutingRule rule{3,
                             static_cast<Scoring>(variant / 4),
                             (variant & 2) != 0,
                             2.5,
                             biases[variant & 1],
                             groups,
                             top_groups,
                             group_rank};
      const Table result = route(rig, logits, rule);
      for (size_t row = 0; row < logits.size(); ++row) {
        const Row expected = reference_route(logits[row], rule);
        ASSERT_EQ(part_of(result[row], 0, 3), part_of(expected, 0, 3)) << groups << " " << variant;
        ASSERT_LE(relative_error(part_of(result[row], 3, 3), part_of(expected, 3, 3)), kFloatNoise);
      }
    }
  }
}

TEST_P(FeedForwardTest, RouteOnlyWeighsTheExpertsThatItIsGiven) {
  const Rig rig(tier());
  RoutingRule rule;
  rule.top_k = 2;
  rule.scoring = Scoring::kSigmoid;
  const auto output = rig.rows(2, 4);
  const auto logits = rig.holding({{0, 9, 0}, {0, 9, 0}});
  rig.run(OpPtr(new Route(logits, rule, output, rig.holding({{2, 0}, {7, NAN}}))), 2);
  EXPECT_EQ(read_rows(*output, 2), (Table{{2, 0, 0.5, 0.5}, {0, 0, 0.5, 0.5}}));
}

TEST_P(FeedForwardTest, GluClampsAndCaps) {
  const auto capped = [](double x, double cap) { return cap > 0 ? cap * std::tanh(x / cap) : x; };
  for (const Glu& glu : {Glu{}, Glu{1, 2}, Glu{1.702F, 7, 1}, Glu{1, 0, 0, 4, 25}}) {
    for (const double size : {0.01, 1.5, 40.0}) {
      const Table values = Random().table(2, 45, size);
      const double limit = glu.limit > 0 ? glu.limit : HUGE_VAL;
      Row expected;
      for (int i = 0; i < 45; ++i) {
        const double gate = std::min(values[0][i], limit);
        const double up = capped(std::clamp(values[1][i], -limit, limit), glu.up_cap) + glu.shift;
        expected.push_back(capped(gate, glu.gate_cap) * up / (1 + std::exp(-glu.slope * gate)));
      }
      std::vector<float> result = to_floats(values[0]);
      tier().glu(result.data(), to_floats(values[1]).data(), glu, 45);
      EXPECT_LE(relative_error({result.begin(), result.end()}, expected), kFloatNoise) << size;
    }
  }
}

TEST_P(FeedForwardTest, RouteSurvivesExtremeLogits) {
  RoutingRule rule;
  rule.top_k = 2;
  const Table result = route(Rig(tier()), {{-1e4, 1e4, 0, 1e4}, Row(4, NAN)}, rule);
  EXPECT_EQ(result[0], (Row{1, 3, 0.5, 0.5}));
  EXPECT_EQ(part_of(result[1], 0, 2), (Row{0, 1}));
}

// The weights as a product of many rows rounds them, which is its result for unit vectors.
Table as_multiplied(const Kernels& tier, const Matrix& matrix, int index) {
  const FormKernels& kernel = tier.forms[matrix.format().form];
  const int columns = matrix.columns();
  std::vector<std::shared_ptr<uint8_t>> owned;
  std::vector<const uint8_t*> units;
  for (int column = 0; column < columns; ++column) {
    Row unit(columns);
    unit[column] = 1;
    units.push_back(owned.emplace_back(encoded(tier, kernel.input, unit)).get());
  }
  const ptrdiff_t stride = ptrdiff_t{matrix.panels()} * kPanelRows;
  std::vector<float> out(columns * stride);
  const uint8_t* panels = matrix.panel(index, 0);
  kernel.matmul({&matrix.layout(), panels, matrix.panels(), units.data(), columns, out.data(),
                 stride, aligned_bytes(kMatmulScratchBytes).get(), panels});
  Table weights(matrix.rows());
  for (int row = 0; row < matrix.rows(); ++row) {
    for (int column = 0; column < columns; ++column)
      weights[row].push_back(out[column * stride + row]);
  }
  return weights;
}

// Every token picks the last expert and none the first. Some choices are computed elsewhere.
class Mixture {
 public:
  static constexpr int kExperts = 6;
  static constexpr int kUsed = 3;
  static constexpr int kWidth = 64;

  Mixture(std::string_view format, int inner, int tokens, std::string_view up_format = "F32") {
    Random random;
    gate_ = random_weights(format, {kExperts, inner, kWidth, 0}, random);
    up_ = random_weights(up_format, {kExperts, inner, kWidth, 0}, random);
    down_ = random_weights(format, {kExperts, 45, inner, 0}, random);
    x_ = random.codes(tokens, kWidth);
    for (int token = 0; token < tokens; ++token) {
      const Row picks = {3.0 + random.below(2), kExperts - 1,
                         token % 5 == 4 ? -1 : 1.0 + random.below(2)};
      routes_.push_back(joined(picks, random.row(kUsed)));
    }
  }

  // Few choices are one queue only where there are spare hidden rows for their products.
  Table run(const Rig& rig, int tokens, int spare_rows = 0) const {
    const std::string_view format = gate_.matrix->format().name;
    const auto output = rig.holding(Table(tokens, Row(down_.matrix->rows(), NAN)));
    const auto hidden = rig.rows(tokens * kUsed + spare_rows, gate_.matrix->rows(), {format});
    rig.run(OpPtr(new Experts(rig.holding(x_, {format}), rig.holding(routes_), gate_.matrix,
                              up_.matrix, down_.matrix, hidden, output)),
            tokens);
    return read_rows(*output, tokens);
  }

  // The hidden rows are rounded as the down projection reads them, and the weights as the kernels
  // do.
  Table expected(const Kernels& tier) const {
    const Encoding encoding = tier.forms[down_.matrix->format().form].input;
    std::vector<Table> gates = gate_.values;
    std::vector<Table> downs = down_.values;
    if (tile_noise(tier, down_.matrix->format().name, static_cast<int>(x_.size())) > kBf16Noise) {
      for (int expert = 0; expert < kExperts; ++expert) {
        gates[expert] = as_multiplied(tier, *gate_.matrix, expert);
        downs[expert] = as_multiplied(tier, *down_.matrix, expert);
      }
    }
    Table sums(x_.size());
    for (size_t token = 0; token < x_.size(); ++token) {
      for (int choice = 0; choice < kUsed; ++choice) {
        const auto expert = static_cast<int>(routes_[token][choice]);
        if (expert < 0) continue;
        const Row exact =
            gated(times(gates[expert], x_[token]), times(up_.values[expert], x_[token]));
        const Row hidden = decoded(encoding, encoded(tier, encoding, exact).get(), exact.size());
        sums[token] =
            plus(sums[token], times(downs[expert], hidden), routes_[token][kUsed + choice]);
      }
    }
    return sums;
  }

 private:
  Weights gate_, up_, down_;
  Table x_, routes_;
};

TEST_P(FeedForwardTest, ExpertsMatchFloat64AndIgnoreTheBatch) {
  const Rig one(tier());
  const Rig three(tier(), {3});
  for (const char* format : kFormats) {
    // A hidden value near a tie may round the other way.
    const double tolerance = 2 * kFloatNoise + product_noise(tier(), format);
    const int odd = find_format(format).source_columns == 1 ? 5 : 0;
    for (const auto& [tokens, inner] : {std::pair{11, 160 + odd}, {kPastOneTile, 32}}) {
      const Mixture mixture(format, inner, tokens);
      const Table result = mixture.run(three, tokens);
      EXPECT_LE(worst_error(result, mixture.expected(tier())), tolerance) << format;
      const double rounding = batch_noise(tier(), format, tokens);
      for (const int fewer : {1, 11}) {
        EXPECT_LE(worst_error(mixture.run(one, fewer), {result.begin(), result.begin() + fewer}),
                  rounding > 0 ? std::max(tolerance, rounding) : 0)
            << format;
      }
    }
  }
}

// Tasks of few rows run from one expert into the next, and a worker's first may be empty.
TEST_P(FeedForwardTest, ExpertsOfFewRowsKeepTheirBitsOnAnyNumberOfWorkers) {
  for (const int inner : {37, 589}) {
    const Mixture mixture("F32", inner, 5);
    for (const int tokens : {1, 5}) {
      const Table alone = mixture.run(Rig(tier()), tokens);
      for (const int workers : {2, 7, 64})
        EXPECT_EQ(mixture.run(Rig(tier(), {workers}), tokens), alone) << inner << ", " << workers;
    }
  }
}

TEST_P(FeedForwardTest, ExpertsKeepTheirBitsInOneQueue) {
  for (const char* format : kFormats) {
    const Mixture mixture(format, 608, 9);
    for (const int tokens : {1, 5, 9}) {
      const Table in_stages = mixture.run(Rig(tier()), tokens);
      for (const int workers : {1, 2, 7, 64}) {
        EXPECT_EQ(mixture.run(Rig(tier(), {workers}), tokens, 64), in_stages)
            << format << ", " << tokens << ", " << workers;
      }
    }
  }
}

// With 36 tokens, some experts have too few rows to be converted.
TEST_P(FeedForwardTest, ExpertsIgnoreWhetherRowsAreConvertedAhead) {
  Kernels plain = tier();
  for (FormKernels& form : plain.forms) form.convert = nullptr;
  for (const char* format : {"Q4_K", "Q8_0", "FP8_128"}) {
    for (const int tokens : {36, 75}) {
      const Mixture mixture(format, 512, tokens, format);
      EXPECT_EQ(mixture.run(Rig(tier(), {3}), tokens), mixture.run(Rig(plain), tokens)) << format;
    }
  }
}

}  // namespace
}  // namespace runtime
