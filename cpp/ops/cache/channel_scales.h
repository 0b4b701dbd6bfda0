#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace runtime {

// A power of two for each channel of each head, at first 1.
//
// Fixed point and 8-bit codes share one scale among many channels, so a large channel would leave
// the others no bits. Keys and values are divided by these before they are rounded, and queries and
// results multiplied, which is exact.
class ChannelScales {
 public:
  ChannelScales() = default;
  ChannelScales(int heads, int width);

  // [heads][width]
  void assign(std::span<const float> scales);

  const float* of(int head) const { return &scales_[head * width_]; }
  const float* inverse_of(int head) const { return &inverses_[head * width_]; }

 private:
  size_t width_ = 0;
  std::vector<float> scales_;
  std::vector<float> inverses_;
};

}  // namespace runtime
