// IEEE half floats without hardware support.
#pragma once

#include <cstdint>

namespace runtime {

static inline float half_to_float(uint16_t half) {
  const uint32_t magnitude = half & 0x7fffU;
  float value = 0;
  if (magnitude < 0x400) {
    value = static_cast<float>(magnitude) * 0x1p-24F;
  } else {
    const uint32_t rebias = magnitude >= 0x7c00 ? 224 : 112;
    value = __builtin_bit_cast(float, (magnitude << 13) + (rebias << 23));
  }
  return (half & 0x8000) != 0 ? -value : value;
}

// Rounds to nearest, ties to even.
static inline uint16_t float_to_half(float value) {
  const auto bits = __builtin_bit_cast(uint32_t, value);
  const uint32_t sign = (bits >> 16) & 0x8000;
  const uint32_t magnitude = bits & 0x7fffffff;
  if (magnitude > 0x7f800000) return sign | 0x7e00;
  if (magnitude >= 0x47800000) return sign | 0x7c00;
  if (magnitude < 0x38800000) {
    // Floats in [0.5, 1) step by 2^-24, as subnormal halves do, so the addition rounds.
    const float shifted = __builtin_bit_cast(float, magnitude) + 0.5F;
    return sign | (__builtin_bit_cast(uint32_t, shifted) & 0x7ff);
  }
  const uint32_t rounded = magnitude + 0xfff + ((magnitude >> 13) & 1);
  return sign | ((rounded >> 13) - (112 << 10));
}

}  // namespace runtime
