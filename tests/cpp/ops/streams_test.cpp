#include "ops/streams/streams.h"

#include <cmath>
#include <numeric>
#include <stdexcept>

#include "ops/linear/grouped_linear.h"
#include "ops/recurrent/convolution.h"
#include "support/rig.h"
#include "support/tiers.h"
#include "support/weights.h"

namespace runtime {
namespace {

constexpr int kTokens = 11, kWidth = 600, kStreams = 2;

SUITE_ON_EVERY_TIER(StreamsTest);

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
Row stream_of(const Row& row, int stream) { return part_of(row, stream * kWidth, kWidth); }

Row softmax(Row x) {
  for (double& value : x) value = std::exp(value);
  return plus({}, x, 1 / std::reduce(x.begin(), x.end()));
}

// For two streams, with scales of 1, no biases and no epsilons.
Row hyper_weights(const Weights& projection, const Row& streams, int iterations) {
  constexpr int kStrip = HyperWeigher::kStrip;
  Row logits;
  for (int column = 0; column < kWidth; column += kStrip) {
    Row strip;
    for (int stream = 0; stream < kStreams; ++stream) {
      Row piece = part_of(stream_of(streams, stream), column, std::min(kStrip, kWidth - column));
      piece.resize(kStrip);
      strip = joined(strip, piece);
    }
    logits = plus(logits, times(projection.values[column / kStrip], strip),
                  std::sqrt(streams.size()) / norm(streams));
  }
  Row matrix = joined(softmax(part_of(logits, 4, 2)), softmax(part_of(logits, 6, 2)));
  for (int pass = 0; pass < 2 * iterations - 1; ++pass) {
    const Row before = matrix;
    for (int i = 0; i < 4; ++i) matrix[i] /= before[i] + before[i ^ (pass % 2 == 0 ? 2 : 1)];
  }
  return joined(
      {sigmoid(logits[0]), sigmoid(logits[1]), 2 * sigmoid(logits[2]), 2 * sigmoid(logits[3])},
      matrix);
}

TEST_P(StreamsTest, WritesWeighsAndReadsAlikeInOnePassAndInStrips) {
  constexpr int kStrips = 5, kWeights = 8;
  Random random;
  const Table earlier = random.table(kTokens, kStreams * kWidth);
  const Table branch = random.table(kTokens, kWidth);
  const Table by = random.table(kTokens, 6);
  const Row gains = random.row(kWidth);
  const Weights projection =
      random_weights("F32", {kStrips, kWeights, kStreams * HyperWeigher::kStrip, 0}, random);
  const double scale = 1 / norm(projection.values[0][0]);  // keeps the logits near 1
  Weights scaled = projection;
  for (Table& matrix : scaled.values) {
    for (Row& row : matrix) row = plus({}, row, scale);
  }

  Table expected;
  for (int row = 0; row < kTokens; ++row) {
    Row streams;
    for (int j = 0; j < kStreams; ++j) {
      Row sum = plus({}, branch[row], 1.5 * by[row][j]);
      for (int i = 0; i < kStreams; ++i)
        sum = plus(sum, stream_of(earlier[row], i), by[row][2 + 2 * i + j]);
      streams = joined(streams, sum);
    }
    const Row weights = hyper_weights(scaled, streams, 3);
    const Row read =
        plus(plus({}, stream_of(streams, 0), weights[0]), stream_of(streams, 1), weights[1]);
    expected.push_back(joined(joined(streams, plus({}, weights, 30)), rms_normed(read, gains, 0)));
  }

  const auto with_workers = [&](int workers) {
    const Rig rig(tier(), {workers});
    const auto streams = rig.rows(kTokens, kStreams * kWidth);
    const auto weights = rig.rows(kTokens, kWeights);
    const auto output = rig.rows(kTokens, kWidth);
    const auto term = rig.holding(branch);
    const HyperRule rule{std::vector<float>(kWeights, scale), std::vector<float>(kWeights), 0, 0,
                         3};
    rig.run(OpPtr(new Streams(
                {streams}, kWidth,
                StreamWrite{
                    {{term, 1}, {term, 0.5}}, rig.holding(earlier), Columns{rig.holding(by), 0, 6}},
                std::make_shared<HyperWeigher>(projection.matrix, rule,
                                               rig.rows(kTokens, kStrips * 32), weights),
                StreamRead{Columns{weights, 0, kStreams}, {to_floats(gains)}, output})),
            kTokens);
    Table result = read_rows(*streams, kTokens);
    for (int row = 0; row < kTokens; ++row) {
      result[row] = joined(result[row], plus({}, read_rows(*weights, 1, row)[0], 30));
      result[row] = joined(result[row], read_rows(*output, 1, row)[0]);
    }
    return result;
  };
  EXPECT_LE(worst_error(with_workers(1), expected), kFloatNoise);
  EXPECT_EQ(with_workers(3), with_workers(1));
}

TEST_P(StreamsTest, ReadsBySoftmaxOrByGates) {
  const Rig rig(tier(), {3});
  Random random;
  const Table streams = random.table(kTokens, kStreams * kWidth);
  const Table logits = random.table(kTokens, kStreams * kWidth, 4);
  const Row query = random.row(kWidth, 0.1);
  const auto rows = rig.holding(streams);
  const auto weights = rig.rows(kTokens, kStreams);
  const auto attended = rig.rows(kTokens, kWidth);
  const auto gated = rig.rows(kTokens, kWidth);
  const auto weigher =
      std::make_shared<SoftmaxWeigher>(to_floats(query), 0, rig.rows(kTokens, 32), weights);
  rig.run(OpPtr(new Streams({rows}, kWidth, {}, weigher,
                            StreamRead{Columns{weights, 0, kStreams}, {}, attended})),
          kTokens);
  const Columns gates{rig.holding(logits), 0, kStreams * kWidth};
  rig.run(OpPtr(new Streams({rows}, kWidth, {}, nullptr, StreamRead{gates, {}, gated})), kTokens);

  for (int row = 0; row < kTokens; ++row) {
    const Row first = stream_of(streams[row], 0);
    const Row second = stream_of(streams[row], 1);
    const Row shares =
        softmax(plus({}, {dot(query, first) / norm(first), dot(query, second) / norm(second)},
                     std::sqrt(kWidth)));
    EXPECT_LE(relative_error(read_rows(*attended, 1, row)[0],
                             plus(plus({}, first, shares[0]), second, shares[1])),
              kFloatNoise);
    Row sum(kWidth);
    for (int i = 0; i < kStreams * kWidth; ++i)
      sum[i % kWidth] += streams[row][i] * sigmoid(logits[row][i]);
    EXPECT_LE(relative_error(read_rows(*gated, 1, row)[0], sum), kFloatNoise);
  }
  EXPECT_THROW(Streams({rows}, kWidth - 1, {}, weigher, {}), std::invalid_argument);
  EXPECT_THROW(Streams({rows, rows}, kWidth, {}, weigher, {}), std::invalid_argument);
  EXPECT_THROW(Streams({rows}, kWidth, {}, nullptr, StreamRead{Columns{rows, 0, 3}, {}, gated}),
               std::invalid_argument);
}

TEST_P(StreamsTest, GatesAValueByEachStreamsMatch) {
  const Rig rig(tier());
  const auto output = rig.rows(1, 12);
  const auto keys = rig.holding({{1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0}});
  const auto queries = rig.holding({{2, 2, 2, 2, -8, -8, -1, -1, 1, 1, 1, 1}});
  const Row value = {1, 2, 3, 4};
  rig.run(std::make_shared<MatchGate>(keys, queries, rig.holding({value}), output), 1);
  const Row expected = joined(joined(plus({}, value, sigmoid(2)), plus({}, value, sigmoid(-3))),
                              plus({}, value, 0.5));
  EXPECT_LE(relative_error(read_rows(*output, 1)[0], expected), kFloatNoise);
}

TEST_P(StreamsTest, ConvolvesTokensThatLieApart) {
  constexpr int kLength = 40, kChannels = 130, kTaps = 3, kDilation = 2,
                kStrip = Convolution::kStrip;
  const Rig rig(tier(), {2});
  Random random;
  const Table x = random.table(kLength, kChannels);
  const Row weights = random.row(2 * kTaps * kStrip);
  const auto output = rig.rows(kLength, kChannels);
  rig.run(OpPtr(new Convolution(rig.holding(x), to_floats(weights), kDilation, {rig.arena(), 1},
                                output)),
          kLength);
  Table expected;
  for (int token = 0; token < kLength; ++token) {
    Row sums(kChannels);
    for (int tap = kTaps - 1, from = token; tap >= 0 && from >= 0; --tap, from -= kDilation) {
      for (int i = 0; i < kChannels; ++i)
        sums[i] += x[from][i] * weights[(i / kStrip * kTaps + tap) * kStrip + i % kStrip];
    }
    expected.push_back(gated(sums, Row(kChannels, 1)));
  }
  EXPECT_LE(worst_error(read_rows(*output, kLength), expected), kFloatNoise);
}

TEST_P(StreamsTest, MultipliesEachGroupByItsOwnMatrix) {
  const Rig rig(tier(), {2});
  Random random;
  for (const std::string_view format : {"F32", "Q8_0"}) {
    const Weights stack = random_weights(format, {2, 45, 64, 0}, random);
    const Table x = random.codes(kTokens, 128);
    const auto output = rig.rows(kTokens, 90);
    rig.run(std::make_shared<GroupedLinear>(rig.holding(x, {format}), stack.matrix, output),
            kTokens);
    Table expected;
    for (const Row& row : x)
      expected.push_back(joined(times(stack.values[0], part_of(row, 0, 64)),
                                times(stack.values[1], part_of(row, 64, 64))));
    EXPECT_LE(worst_error(read_rows(*output, kTokens), expected), kFloatNoise);
  }
}

}  // namespace
}  // namespace runtime
