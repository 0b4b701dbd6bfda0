#include "ops/cache/channel_scales.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace runtime {
namespace {

bool is_invertible_power_of_two(float x) {
  int exponent = 0;
  return std::frexp(x, &exponent) == 0.5F && std::isnormal(x) && std::isnormal(1 / x);
}

}  // namespace

ChannelScales::ChannelScales(int heads, int width)
    : width_(width), scales_(heads * width_, 1), inverses_(scales_) {}

void ChannelScales::assign(std::span<const float> scales) {
  require(scales.size() == scales_.size(), "there must be a scale for each channel");
  require(std::ranges::all_of(scales, is_invertible_power_of_two),
          "a channel's scale must be a power of two");
  std::ranges::copy(scales, scales_.begin());
  std::ranges::transform(scales, inverses_.begin(), [](float x) { return 1 / x; });
}

}  // namespace runtime
