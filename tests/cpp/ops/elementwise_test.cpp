#include "ops/elementwise.h"

#include <cmath>
#include <stdexcept>

#include "support/rig.h"
#include "support/tiers.h"

namespace runtime {
namespace {

constexpr int kTokens = 9;

SUITE_ON_EVERY_TIER(ElementwiseTest);

TEST_P(ElementwiseTest, JoinsSlicesAndGatesOfAnyWidth) {
  const Rig rig(tier(), {2});
  const Table values = Random().table(kTokens, 90, 6);
  const auto rows = rig.holding(values);
  const std::vector<Product> products = {
      {{rows, 3, 5}, Activation::kNone, {}},
      {{rows, 1, 37}, Activation::kSilu, Columns{rows, 50, 37}},
      {{rows, 40, 21}, Activation::kSigmoid, Columns{rows, 7, 3}},
      {{rows, 70, 20}, Activation::kNone, Columns{rows, 0, 1}},
      {{rows, 2, 4}, Activation::kSilu, {}}};
  const auto output = rig.rows(kTokens, 87);
  rig.run(std::make_shared<Elementwise>(products, output), kTokens);

  Table expected;
  for (const Row& row : values) {
    Row& result = expected.emplace_back();
    for (const auto& [x, activation, by, glu] : products) {
      const Columns factor = by.value_or(x);
      for (int i = 0; i < x.width; ++i) {
        double value = row[x.start + i];
        const double sigmoid = 1 / (1 + std::exp(-value));
        if (activation == Activation::kSilu) value *= sigmoid;
        if (activation == Activation::kSigmoid) value = sigmoid;
        result.push_back(by ? value * row[factor.start + i * factor.width / x.width] : value);
      }
    }
  }
  EXPECT_LE(worst_error(read_rows(*output, kTokens), expected), kFloatNoise);
}

TEST_P(ElementwiseTest, RefusesColumnsThatDoNotFit) {
  const Rig rig(tier());
  const auto rows = rig.rows(kTokens, 12);
  const auto fewer = rig.rows(kTokens - 1, 12);
  for (const Product& product : {Product{{rows, 1, 12}, Activation::kNone, {}},
                                 Product{{rows, 0, 11}, Activation::kNone, {}},
                                 Product{{fewer, 0, 12}, Activation::kNone, {}},
                                 Product{{rows, 0, 12}, Activation::kNone, Columns{rows, 0, 5}}}) {
    EXPECT_THROW(Elementwise({product}, rig.rows(kTokens, 12)), std::invalid_argument);
  }
}

}  // namespace
}  // namespace runtime
