#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <stdexcept>

#include "ops/sparse/compress.h"
#include "ops/sparse/layer_norm.h"
#include "ops/sparse/select.h"
#include "ops/sparse/sparse_attention.h"
#include "support/rig.h"
#include "support/tiers.h"

namespace runtime {
namespace {

constexpr int kTokens = 700;
constexpr int kWidth = 32;
constexpr int kLast = 3;  // tokens in the step under test

using Spans = std::vector<int32_t>;

HeadPart heads_of(const ActivationsPtr& rows, int width = kWidth) {
  return {rows, 0, width, width, nullptr, Pairing::kHalf};
}

// Of the sequence that `Rig::run` feeds.
CachePtr cache_of(const Rig& rig, const Table& rows, CacheType type, int period = 1) {
  const int width = static_cast<int>(rows[0].size());
  auto cache = std::make_shared<Cache>(rig.arena(), type, ceil_div(kTokens, kPageTokens), 1, width,
                                       0, period);
  rig.run(std::make_shared<CacheWrite>(std::vector{heads_of(rig.holding(rows), width)}, cache),
          kTokens);
  return cache;
}

std::shared_ptr<CachedKeys> keys_of(const Rig& rig, CachePtr cache) {
  const int value_width = cache->type() == CacheType::kFixed ? 0 : kWidth;
  return std::make_shared<CachedKeys>(rig.tier(), std::move(cache), kWidth, kWidth - value_width,
                                      value_width);
}

void run_last(const Rig& rig, const std::vector<OpPtr>& ops) {
  Batch batch = one_sequence(kLast);
  batch.past = {kTokens - kLast};
  batch.pages = one_sequence(kTokens).pages;
  rig.program(in_turn(ops))->run(Step(batch, {}));
}

// Each span's score, for the heads of one group.
Row span_scores(const Table& keys, const Row& query, const Row& weights, const ChoiceRule& rule,
                int position) {
  Row scores(rule.spans(position), -1e9);
  for (int key = 0; key < rule.keys(position); ++key) {
    double score = 0;
    for (size_t head = 0; head < weights.size(); ++head) {
      const Row& row = keys[(key + 1) * rule.period - 1];
      score += weights[head] * std::max(0.0, dot(part_of(query, head * kWidth, kWidth), row));
    }
    scores[key / rule.block] = std::max(scores[key / rule.block], score);
  }
  std::fill(scores.end() - rule.local, scores.end(), 1e9);
  return scores;
}

SUITE_ON_EVERY_TIER(SparseTest);

TEST_P(SparseTest, TopKKeepsTheHighestAndOfEqualsTheEarliest) {
  Random random;
  for (const int k : {1, 7, 100, 999}) {
    for (const int distinct : {1, 5, 1 << 30}) {
      Spans ranks(1000);
      for (int32_t& rank : ranks) rank = random.below(distinct) - distinct / 2;
      Spans room(TopK::room(k));
      TopK best(tier(), k, room.data());
      for (int first = 0; first < 1000; first += 50) best.offer(&ranks[first], 50, first);
      Spans choice(1 + 2 * k);
      best.write(choice.data());

      Spans expected(ranks.size());
      std::iota(expected.begin(), expected.end(), 0);
      std::ranges::stable_sort(expected, [&](int a, int b) { return ranks[a] > ranks[b]; });
      expected.resize(k);
      std::ranges::sort(expected);
      EXPECT_EQ(choice[0], k);
      EXPECT_EQ(Spans(&choice[1], &choice[1 + k]), expected);
    }
  }
}

TEST_P(SparseTest, SelectsTheBestSpansHoweverTheWorkIsCut) {
  constexpr int kHeads = 14;
  const Rig rig(tier(), {64});
  Random random;
  const Table keys = random.table(kTokens, kWidth);
  const Table queries = random.table(kLast, kHeads * kWidth);
  const Table weights = random.table(kLast, kHeads);
  for (const ChoiceRule rule : {ChoiceRule{.top_k = 90}, ChoiceRule{.top_k = 9, .period = 2},
                                ChoiceRule{.top_k = 4, .block = 50, .local = 2, .groups = 2}}) {
    const auto cached = keys_of(
        rig,
        cache_of(rig, keys, rule.period == 1 ? CacheType::kFixed : CacheType::kI16, rule.period));
    const auto select = [&](KeyShare share, int rank_rows, const ActivationsPtr& output) {
      return std::make_shared<Select>(heads_of(rig.holding(queries)), kHeads,
                                      Columns{rig.holding(weights), 0, kHeads}, true, cached, rule,
                                      share, rig.rows(rank_rows, kSegmentTokens), output);
    };
    std::vector<ActivationsPtr> rows(5);
    for (ActivationsPtr& each : rows) each = rig.rows(kLast, rule.width());
    run_last(rig, {select({}, 1, rows[0]), select({}, 99, rows[1]), select({0, 2}, 99, rows[3]),
                   select({1, 2}, 1, rows[4]),
                   std::make_shared<MergeChoices>(std::vector{rows[3], rows[4]}, rule, rows[2])});

    const int heads = kHeads / rule.groups;
    for (int choice = 0; choice < kLast * rule.groups; ++choice) {
      const int row = choice / rule.groups;
      const int group = choice % rule.groups;
      const auto chosen = [&](int way) {
        const int32_t* spans = rule.in(*rows[way], row, group) + 1;
        return Spans(spans, spans + spans[-1]);
      };
      const Row scores =
          span_scores(keys, part_of(queries[row], group * heads * kWidth, heads * kWidth),
                      part_of(weights[row], group * heads, heads), rule, kTokens - kLast + row);
      Row sorted = scores;
      std::ranges::sort(sorted, std::greater());
      ASSERT_EQ(chosen(0).size(), rule.top_k);
      const Spans first = chosen(0);
      EXPECT_EQ(std::ranges::adjacent_find(first, std::greater_equal()), first.end());
      // A score is a sum over the heads of products of about 3.
      for (const int span : chosen(0))
        EXPECT_GE(scores[span], sorted[rule.top_k - 1] - 3 * heads * kHalfNoise);
      EXPECT_EQ(chosen(1), chosen(0));
      EXPECT_EQ(chosen(2), chosen(0));
    }
  }
}

// The keys at the start of each row of ranks are the sample, which here misleads in both ways.
TEST_P(SparseTest, AnUnfairSampleChangesNoChoice) {
  const Rig rig(tier(), {2});
  const ChoiceRule rule{.top_k = 90};
  for (const double sampled : {-9.0, 0.0, 9.0}) {
    Table keys = Random().table(kTokens, kWidth);
    for (int key = 0; key < kTokens; ++key) keys[key][0] += key % kSegmentTokens < 32 ? sampled : 0;
    const auto cached = keys_of(rig, cache_of(rig, keys, CacheType::kFixed));
    Table queries(kLast, Row(kWidth));
    for (Row& query : queries) query[0] = 1;
    const auto chosen = [&](int rank_rows) {
      const auto output = rig.rows(kLast, rule.width());
      run_last(rig, {std::make_shared<Select>(heads_of(rig.holding(queries)), 1, std::nullopt,
                                              false, cached, rule, KeyShare{},
                                              rig.rows(rank_rows, kSegmentTokens), output)});
      return Spans(rule.in(*output, 0, 0), rule.in(*output, 0, 0) + rule.width());
    };
    EXPECT_EQ(chosen(99), chosen(1)) << sampled;
    EXPECT_EQ(chosen(99)[0], rule.top_k);
  }
}

TEST_P(SparseTest, AttendsToAWindowAndToChosenRowsAndReadsNoOthers) {
  constexpr int kHeads = 40;
  constexpr int kWindow = 70;
  const ChoiceRule rule{.top_k = 300, .period = 2};
  const Rig rig(tier(), {2});
  Random random;
  Table recent = random.table(kTokens, kWidth);
  Table entries = random.table(kTokens, kWidth);
  const Table queries = random.table(kLast, kHeads * kWidth, 3);
  const Row poison(kWidth, std::numeric_limits<double>::quiet_NaN());
  std::fill(recent.begin(), recent.end() - kLast - kWindow + 1, poison);
  Spans spans;
  for (int span = 0; span < kTokens / 2; ++span) {
    if (span % 8 > 0 && std::ssize(spans) < rule.top_k) {
      spans.push_back(span);
    } else {
      entries[2 * span + 1] = poison;
    }
  }
  const auto choices = rig.rows(kLast, rule.width());
  Table expected(kLast);
  for (int row = 0; row < kLast; ++row) {
    std::ranges::copy(spans, rule.in(*choices, row, 0) + 1);
    const auto end = recent.end() - kLast + row + 1;
    Table seen(end - kWindow, end);
    for (const int span : spans) seen.push_back(entries[2 * span + 1]);
    for (int head = 0; head < kHeads; ++head) {
      Row sum(kWidth);
      double total = 0;
      for (const Row& key : seen) {
        const double weight = std::exp(dot(part_of(queries[row], head * kWidth, kWidth), key) / 2);
        sum = plus(sum, key, weight);
        total += weight;
      }
      expected[row] = joined(expected[row], plus(Row(kWidth), sum, 1 / total));
    }
  }

  for (const CacheType type : {CacheType::kI16, CacheType::kF16, CacheType::kQ8}) {
    const std::vector sources{keys_of(rig, cache_of(rig, recent, type)),
                              keys_of(rig, cache_of(rig, entries, type, 2))};
    const auto attend = [&](int partial_rows) {
      const auto output = rig.rows(kLast, kHeads * kWidth);
      AttentionExtras extras;
      extras.window = kWindow;
      run_last(rig, {std::make_shared<SparseAttention>(
                        std::vector{heads_of(rig.holding(queries))}, kHeads, 0.5F, sources, choices,
                        rule, 0, rig.rows(partial_rows, HeadWriter::softmax_width(kWidth)), output,
                        extras)});
      return read_rows(*output, kLast);
    };
    const Table whole = attend(1);
    EXPECT_LE(worst_error(whole, expected), kAttentionNoise + cache_noise(type));
    EXPECT_EQ(attend(kLast * kHeads * 3), whole);
  }
}

TEST_P(SparseTest, CompressesOverlappingPeriods) {
  constexpr int kPeriod = 3;
  constexpr int kRun = 16;  // two of values, then two of logits
  const Rig rig(tier(), {2});
  Random random;
  const Table raw = random.table(kTokens, 4 * kRun, 4);
  const Row bias = random.row(kPeriod * 2 * kRun);
  const auto output = rig.rows(kTokens, kRun);
  rig.run(std::make_shared<Compress>(cache_of(rig, raw, CacheType::kF32), kPeriod, 2,
                                     to_floats(bias), output),
          kTokens);
  for (int end = kPeriod; end <= kTokens; end += kPeriod) {
    Row expected(kRun);
    for (int i = 0; i < kRun; ++i) {
      double total = 0;
      for (int token = std::max(0, end - 2 * kPeriod); token < end; ++token) {
        const int column = i + (token < end - kPeriod ? 0 : kRun);
        const double weight =
            std::exp(raw[token][2 * kRun + column] + bias[token % kPeriod * 2 * kRun + column]);
        expected[i] += weight * raw[token][column];
        total += weight;
      }
      expected[i] /= total;
    }
    const Table rows = read_rows(*output, 2, end - 2);
    EXPECT_EQ(rows[0], Row(kRun));
    EXPECT_LE(relative_error(rows[1], expected), kFloatNoise);
  }
}

TEST_P(SparseTest, LayerNormCentresItsRow) {
  const Rig rig(tier());
  Random random;
  const Row x = plus(random.row(21), Row(21, 3));
  const Row weight = random.row(21);
  const Row bias = random.row(21);
  const auto output = rig.rows(1, 21);
  rig.run(std::make_shared<LayerNorm>(rig.holding({x}), to_floats(weight), to_floats(bias), 0.25F,
                                      output),
          1);
  const Row centred = plus(x, Row(21, 1), -std::accumulate(x.begin(), x.end(), 0.0) / 21);
  EXPECT_LE(worst_error(read_rows(*output, 1), {plus(rms_normed(centred, weight, 0.25), bias)}),
            kFloatNoise);
}

TEST_P(SparseTest, RefusesChoicesThatDoNotFitTheirCache) {
  const Rig rig(tier());
  const auto keys = keys_of(rig, cache_of(rig, Random().table(kTokens, kWidth), CacheType::kI16));
  const auto select = [&](ChoiceRule rule, int width) {
    return Select(heads_of(rig.rows(1, kWidth)), 1, {}, true, keys, rule, {},
                  rig.rows(1, kSegmentTokens), rig.rows(1, width));
  };
  EXPECT_NO_THROW(select({.top_k = 2}, 5));
  EXPECT_THROW(select({.top_k = 2}, 4), std::invalid_argument);
  EXPECT_THROW(select({.top_k = 2, .period = 2}, 5), std::invalid_argument);
  EXPECT_THROW(select({.top_k = 2, .local = 3}, 5), std::invalid_argument);
  EXPECT_THROW(select({.top_k = 2, .groups = 2}, 10), std::invalid_argument);
}

}  // namespace
}  // namespace runtime
