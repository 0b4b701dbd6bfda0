// The fixed-point product with 64 keys or value columns, which attention and indexers share.
#pragma once

#include "kernels/simd.h"

namespace runtime::RUNTIME_ISA {

static_assert(kValueStrip == kPageTokens);
inline constexpr ptrdiff_t kStrip = kValueStrip;  // words in a row of packed keys or values
inline constexpr int kStripVectors = kStrip / kLanes;

using I16 = int16_t __attribute__((vector_size(sizeof(I32))));

// The low half of each lane of `first`, then of `second`.
inline I16 low_halves(I32 first, I32 second) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return __builtin_shufflevector(reinterpret_cast<I16>(first), reinterpret_cast<I16>(second),
                                   2 * I...);
  }(std::make_integer_sequence<int, 2 * kLanes>());
}

// Lane i pairs the two codes numbered Start + i.
template <int Start>
inline I16 interleave(I16 first, I16 second) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return __builtin_shufflevector(first, second, (Start + I / 2 + I % 2 * 2 * kLanes)...);
  }(std::make_integer_sequence<int, 2 * kLanes>());
}

// One row of a strip of values, from two keys' codes. Whole blocks past `width` become zeros.
RUNTIME_INLINE inline void pair_values(const uint8_t* even, const uint8_t* odd, ptrdiff_t width,
                                       float* pairs) {
  unroll<kStripVectors / 2>([&]<int V>() RUNTIME_INLINE {
    constexpr ptrdiff_t kColumn = ptrdiff_t{2} * V * kLanes;
    I16 first{};
    I16 second{};
    if (kColumn < kBlockColumns || kColumn < width) {
      first = load_unaligned<I16>(even + 2 * kColumn);
      second = load_unaligned<I16>(odd + 2 * kColumn);
    }
    store_unaligned(pairs + kColumn, interleave<0>(first, second));
    store_unaligned(pairs + kColumn + kLanes, interleave<kLanes>(first, second));
  });
}

// Fewer rows leave room for more vectors, which hide the multiply-add's latency.
constexpr int vectors_for(int rows) {
  return lesser(kStripVectors, kAttentionTile.vectors * (2 * rows <= kAttentionTile.rows ? 2 : 1));
}

// Calls `take(row, column, sums)` for each vector of rows[r][0:pairs] · strip[0:pairs][0:columns].
template <int Rows, int Vectors = vectors_for(Rows), class Take>
RUNTIME_INLINE inline void multiply_strip(const float* rows, ptrdiff_t stride, const float* strip,
                                          int pairs, ptrdiff_t columns, Prefetch& prefetch,
                                          Take&& take) {
  for (ptrdiff_t column = 0; column < columns; column += ptrdiff_t{Vectors} * kLanes) {
    if (prefetch.later != nullptr && prefetch.next >= prefetch.end) prefetch = *prefetch.later;
    PairDot sums[Rows][Vectors];
    ptrdiff_t k = 0;
    do {
      prefetch_line<ceil_div(Vectors * kLanes, 16)>(prefetch);  // as much as this step reads
      for_each_sum<Rows, Vectors>([&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
        sums[r][v].add(splat(load_unaligned<int32_t>(rows + r * stride + k)),
                       load_words(strip + k * kStrip + column + v * kLanes));
      });
    } while (++k < pairs);
    for_each_sum<Rows, Vectors>([&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
      take(r, column + v * kLanes, to_float(sums[r][v].finish()));
    });
  }
}

}  // namespace runtime::RUNTIME_ISA
