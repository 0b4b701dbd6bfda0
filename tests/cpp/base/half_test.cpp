#include "base/half.h"

#include <gtest/gtest.h>

#include <cmath>

namespace runtime {
namespace {

constexpr int kInfinity = 0x7c00;

// IEEE 754's definition. Infinity's bits give 65536, which is where rounding places it.
float value_of(int bits) {
  const int exponent = bits >> 10;
  const auto fraction = static_cast<float>(bits & 1023);
  return exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
}

TEST(HalfTest, EveryFiniteHalfConvertsExactly) {
  for (int bits = 0; bits < kInfinity; ++bits) {
    ASSERT_EQ(half_to_float(bits), value_of(bits));
    ASSERT_EQ(half_to_float(bits | 0x8000), -value_of(bits));
    ASSERT_EQ(float_to_half(value_of(bits)), bits);
    ASSERT_EQ(float_to_half(-value_of(bits)), bits | 0x8000);
  }
}

TEST(HalfTest, RoundsToNearestAndTiesToEven) {
  for (int bits = 0; bits < kInfinity; ++bits) {
    const float middle = (value_of(bits) + value_of(bits + 1)) / 2;
    ASSERT_EQ(float_to_half(std::nextafter(middle, 0.0F)), bits);
    ASSERT_EQ(float_to_half(middle), bits + bits % 2);
    ASSERT_EQ(float_to_half(std::nextafter(middle, INFINITY)), bits + 1);
  }
}

TEST(HalfTest, KeepsInfinityAndNan) {
  EXPECT_EQ(half_to_float(kInfinity), INFINITY);
  EXPECT_EQ(half_to_float(float_to_half(-1e9F)), -INFINITY);
  EXPECT_TRUE(std::isnan(half_to_float(float_to_half(NAN))));
}

}  // namespace
}  // namespace runtime
