#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/half.h"
#include "ops/cache/cache.h"
#include "support/encoded.h"
#include "support/tiers.h"
#include "support/weights.h"

namespace runtime {
namespace {

constexpr int kLengths[] = {1, 3, 4, 7, 8, 15, 16, 17, 33, 100, 1031};
constexpr float kGuard = 77;

// Runs `kernel` on a copy of `row`, and checks that it writes nothing after it.
template <class Kernel>
Row in_place(const Row& row, Kernel kernel) {
  std::vector<float> floats = to_floats(row);
  floats.push_back(kGuard);
  kernel(floats.data());
  EXPECT_EQ(floats.back(), kGuard);
  return {floats.begin(), floats.end() - 1};
}

// Blocks of very different sizes, one of them all zero.
Row uneven_blocks() {
  Random random;
  return joined(joined(random.row(32, 1e-2), Row(32)), joined(random.row(32, 900), random.row(32)));
}

// Half a step of each run's 8-bit scale, and `scale_error` of the run's peak.
void expect_nearest_codes(const Row& actual, const Row& exact, int run, double scale_error) {
  for (size_t first = 0; first < exact.size(); first += run) {
    const Row part = part_of(exact, static_cast<int>(first), run);
    EXPECT_LE(largest_magnitude(plus(part_of(actual, static_cast<int>(first), run), part, -1)),
              largest_magnitude(part) * (0.5 / 127 + scale_error));
  }
}

SUITE_ON_EVERY_TIER(VectorTest);

TEST_P(VectorTest, ScaleAndAdd) {
  Random random;
  for (const int count : kLengths) {
    const Row x = random.row(count);
    const Row sum = random.row(count);
    const std::vector<float> floats = to_floats(x);
    const Row scaled =
        in_place(sum, [&](float* out) { tier().scale(floats.data(), -4, count, out); });
    EXPECT_EQ(scaled, plus({}, x, -4));
    const Row added =
        in_place(sum, [&](float* out) { tier().add_scaled(floats.data(), 0.75, count, out); });
    EXPECT_LE(relative_error(added, plus(sum, x, 0.75)), kFloatNoise);
  }
}

TEST_P(VectorTest, ScaleEach) {
  Random random;
  for (const int count : kLengths) {
    const Row x = random.row(count);
    const std::vector<float> factors = to_floats(random.row(count));
    Row expected = x;
    for (int i = 0; i < count; ++i) expected[i] *= factors[i];
    const Row result =
        in_place(x, [&](float* out) { tier().scale_each(out, factors.data(), count); });
    EXPECT_LE(relative_error(result, expected), kFloatNoise) << count;
  }
}

TEST_P(VectorTest, RmsNorm) {
  Random random;
  for (const int count : kLengths) {
    for (const double size : {0.0, 1e-3, 1e4}) {
      const Row x = random.row(count, size);
      const Row weight = random.row(count);
      const Row result = in_place(x, [&](float* out) {
        tier().rms_norm(to_floats(x).data(), to_floats(weight).data(), 1e-5, count, out);
      });
      EXPECT_LE(relative_error(result, rms_normed(x, weight, 1e-5)), kFloatNoise) << count;
    }
  }
}

TEST_P(VectorTest, SiluIsAccurateForEachValue) {
  Random random;
  for (const int count : kLengths) {
    const Row gate = random.row(count, 12);
    const Row up = random.row(count);
    const Row result =
        in_place(gate, [&](float* x) { tier().silu_multiply(x, to_floats(up).data(), count); });
    const Row expected = gated(gate, up);
    for (int i = 0; i < count; ++i) {
      ASSERT_NEAR(result[i], expected[i], kFloatNoise * std::abs(expected[i])) << gate[i];
    }
  }
}

TEST_P(VectorTest, SiluLevelsOffAtBothEnds) {
  const Row gate = {0, 100, 0x1p30, -100, -0x1p30};
  const Row result = in_place(
      gate, [&](float* x) { tier().silu_multiply(x, std::vector<float>(5, 1).data(), 5); });
  EXPECT_LT(largest_magnitude(plus(result, {0, 100, 0x1p30, 0, 0}, -1)), 1e-20);
}

TEST_P(VectorTest, RotateInBothPairings) {
  Random random;
  for (const bool adjacent : {true, false}) {
    for (const int pairs : {1, 3, 4, 9, 16, 21, 64}) {
      const Row angles = random.row(pairs, 3);
      std::vector<float> cos_sin(size_t{4} * pairs);
      for (int i = 0; i < 2 * pairs; ++i) {
        const double angle = angles[adjacent ? i / 2 : i % pairs];
        const bool first = adjacent ? i % 2 == 0 : i < pairs;
        cos_sin[i] = std::cos(angle);
        cos_sin[2 * pairs + i] = first ? -std::sin(angle) : std::sin(angle);
      }
      const Row x = random.row(2 * pairs);
      const Row result = in_place(x, [&](float* out) {
        tier().rotate(out, cos_sin.data(), 2 * pairs,
                      adjacent ? Pairing::kAdjacent : Pairing::kHalf);
      });
      EXPECT_LE(relative_error(result, rotated(x, angles, adjacent)), kFloatNoise) << pairs;
    }
  }
}

SUITE_ON_EVERY_TIER(EncodingTest);

Row round_trip(const Kernels& tier, Encoding encoding, const Row& row) {
  return decoded(encoding, encoded(tier, encoding, row).get(), static_cast<int>(row.size()));
}

TEST_P(EncodingTest, FloatsAreExact) {
  EXPECT_EQ(round_trip(tier(), Encoding::kF32, uneven_blocks()), uneven_blocks());
}

TEST_P(EncodingTest, Bf16RoundsToNearestEven) {
  EXPECT_EQ(round_trip(tier(), Encoding::kBf16, {257, 259, -257, 257.5, 256.5, 511.5, 0}),
            (Row{256, 260, -256, 258, 256, 512, 0}));
}

TEST_P(EncodingTest, BytesTakeTheNearestCode) {
  const Row x = uneven_blocks();
  expect_nearest_codes(round_trip(tier(), Encoding::kQ8, x), x, kBlockColumns, kFloatNoise);
  expect_nearest_codes(round_trip(tier(), Encoding::kQ8Row, x), x, 128, kFloatNoise);
  EXPECT_EQ(round_trip(tier(), Encoding::kQ8Row, Row(32)), Row(32));
}

TEST_P(EncodingTest, BlocksCarryTheSumsOfTheirCodes) {
  for (const Row& x :
       {Random().row(32), Row(32, 5), Row(32, -5), joined(Row(16, -1), Row(16, 1))}) {
    const auto block = load_unaligned<Q8Block>(encoded(tier(), Encoding::kQ8, x).get());
    const int total = std::accumulate(block.codes, block.codes + 32, 0);
    EXPECT_EQ(block.bias, -128 * total);
    EXPECT_EQ(block.first_half_bias, -128 * std::accumulate(block.codes, block.codes + 16, 0));
    EXPECT_FLOAT_EQ(block.sum, block.scale * static_cast<float>(total));
  }
}

TEST_P(EncodingTest, ABlocksRestsGiveFourMoreBits) {
  for (const Row& x : {Random().row(32), Row(32, 0), joined(Row(16, -1), Row(16, 0.3))}) {
    const auto block = load_unaligned<Q8Block>(encoded(tier(), Encoding::kQ8, x).get());
    for (int i = 0; i < kBlockColumns; ++i) {
      const int rest = (block.rests[i % 16] >> (i / 16 * 4) & 15) - 8;
      // Half a sixteenth, or a whole one where 8 would not fit.
      const double bound = block.scale / (rest == 7 ? 15.9 : 31.9);
      EXPECT_NEAR(block.scale * (block.codes[i] + rest / 16.0), x[i], bound);
    }
  }
}

SUITE_ON_EVERY_TIER(CacheTypeTest);

Row through_cache(const Kernels& tier, CacheType type, const Row& row) {
  const int width = static_cast<int>(row.size());
  const auto bytes = aligned_bytes(Cache::bytes_for(type, width));
  const CacheKernels& kernels = tier.cache[static_cast<int>(type)];
  kernels.write(to_floats(row).data(), width, bytes.get());
  return in_place(row, [&](float* out) { kernels.read(bytes.get(), width, out); });
}

TEST_P(CacheTypeTest, EachTypeKeepsItsPrecision) {
  const Row x = uneven_blocks();
  EXPECT_EQ(through_cache(tier(), CacheType::kF32, x), x);
  expect_nearest_codes(through_cache(tier(), CacheType::kQ8, x), x, kBlockColumns, kHalfNoise);
  Row halves = x;
  for (double& value : halves) value = half_to_float(float_to_half(static_cast<float>(value)));
  EXPECT_EQ(through_cache(tier(), CacheType::kF16, x), halves);
}

TEST_P(CacheTypeTest, HalvesSaturateInsteadOfBecomingInfinite) {
  EXPECT_EQ(through_cache(tier(), CacheType::kF16, joined(Row(16, 1e6), Row(16, -1e6))),
            joined(Row(16, 65504), Row(16, -65504)));
}

TEST(DispatchTest, ACapSelectsItsTier) {
  for (const Kernels* tier : available_kernels()) EXPECT_EQ(&select_kernels(tier->name), tier);
  EXPECT_EQ(&select_kernels(""), &select_kernels("amx"));
  EXPECT_STRNE(select_kernels("").name, "amx-model");
  EXPECT_THROW(select_kernels("sse"), std::invalid_argument);
}

}  // namespace
}  // namespace runtime
