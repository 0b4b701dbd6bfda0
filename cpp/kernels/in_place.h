// Attention's two products on kI16 rows where they lie, for queries too few to repay packing them.
// The sums are of whole numbers, so they are those of the packed page.
#pragma once

#include "kernels/strip.h"

namespace runtime::RUNTIME_ISA {

// Fetches a little with each step of a product, and goes on to at most `runs` later runs.
struct RunFetcher {
  Prefetch prefetch;
  int runs;

  RUNTIME_INLINE void step() {
    if (prefetch.next >= prefetch.end && runs > 0 && prefetch.later != nullptr) [[unlikely]] {
      prefetch = *prefetch.later;
      --runs;
    }
    prefetch_line<ceil_div(kLanes, 8)>(prefetch);
  }
};

// Lane i becomes the sum of vector i.
template <int Size = kLanes / 2>
RUNTIME_INLINE inline I32 add_up_each(I32 (&vectors)[kLanes]) {
  unroll<Size>([&]<int I>() RUNTIME_INLINE {
    F32 first = as_float(vectors[I]);
    F32 second = as_float(vectors[I + Size]);
    exchange_blocks<Size>(first, second);
    vectors[I] = as_int(first) + as_int(second);
  });
  if constexpr (Size > 1) return add_up_each<Size / 2>(vectors);
  return vectors[0];
}

// scores[r][key] = queries[r] · rows[key], for `count` keys or a few more. Lanes are channels.
template <int Rows>
RUNTIME_INLINE inline void score_in_place(const float* queries, ptrdiff_t width,
                                          const uint8_t* const* rows, int count,
                                          RunFetcher& fetcher, float (*scores)[kPageTokens]) {
  constexpr int kKeys = lesser(kLanes, vectors_for(Rows));
  for (ptrdiff_t first = 0; first < count; first += kLanes) {
    I32 products[Rows][kLanes];
    for (ptrdiff_t key = 0; key < kLanes; key += kKeys) {
      PairDot sums[Rows][kKeys];
      const uint8_t* const* keys = rows + first + key;
      ptrdiff_t word = 0;
      do {
        fetcher.step();
        for_each_sum<Rows, kKeys>([&](ptrdiff_t r, ptrdiff_t k) RUNTIME_INLINE {
          sums[r][k].add(load_words(queries + r * width + word),
                         load_words(keys[k] + kI16Codes + 4 * word));
        });
      } while ((word += kLanes) < width / 2);
      for_each_sum<Rows, kKeys>([&](ptrdiff_t r, ptrdiff_t k)
                                    RUNTIME_INLINE { products[r][key + k] = sums[r][k].finish(); });
    }
    for (int r = 0; r < Rows; ++r) {
      I32 vectors[kLanes];
      unroll<kLanes>([&]<int I>() RUNTIME_INLINE { vectors[I] = products[r][I]; });
      store_unaligned(&scores[r][first], to_float(add_up_each(vectors)));
    }
  }
}

// Pairs the lower or upper four codes of every eight. Staying within 16 bytes is one instruction.
template <int Half>
inline I32 pair_halves(I16 even, I16 odd) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return reinterpret_cast<I32>(__builtin_shufflevector(
        even, odd, (I / 8 * 8 + 4 * Half + I % 8 / 2 + I % 2 * 2 * kLanes)...));
  }(std::make_integer_sequence<int, 2 * kLanes>());
}

// Puts the columns of the two halves' sums back in order, from `Start`.
template <int Start>
inline I32 join_halves(I32 lower, I32 upper) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return __builtin_shufflevector(lower, upper,
                                   ((Start + I) / 8 * 4 + I % 4 + (Start + I) / 4 % 2 * kLanes)...);
  }(std::make_integer_sequence<int, kLanes>());
}

// Calls `take(r, column, sums)` for each vector of weights[r] · rows[0:count][first:][0:width].
template <int Rows, class Take>
RUNTIME_INLINE inline void sum_in_place(const float (*weights)[kPageTokens],
                                        const uint8_t* const* rows, int count, ptrdiff_t first,
                                        ptrdiff_t width, RunFetcher& fetcher, Take&& take) {
  constexpr int kVectors = vectors_for(Rows);
  for (ptrdiff_t column = 0; column < width; column += ptrdiff_t{kVectors} * kLanes) {
    const ptrdiff_t offset = kI16Codes + 2 * (first + column);
    PairDot sums[Rows][kVectors];
    ptrdiff_t pair = 0;
    do {
      fetcher.step();
      I32 values[kVectors];
      unroll<kVectors / 2>([&]<int V>() RUNTIME_INLINE {
        const auto even = load_unaligned<I16>(rows[2 * pair] + offset + V * sizeof(I16));
        const auto odd = load_unaligned<I16>(rows[2 * pair + 1] + offset + V * sizeof(I16));
        values[2 * V] = pair_halves<0>(even, odd);
        values[2 * V + 1] = pair_halves<1>(even, odd);
      });
      for_each_sum<Rows, kVectors>([&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
        sums[r][v].add(splat(load_unaligned<int32_t>(&weights[r][pair])), values[v]);
      });
    } while (2 * ++pair < count);
    for_each_sum<Rows, kVectors / 2>([&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
      const I32 lower = sums[r][2 * v].finish();
      const I32 upper = sums[r][2 * v + 1].finish();
      take(r, column + 2 * v * kLanes, to_float(join_halves<0>(lower, upper)));
      take(r, column + (2 * v + 1) * kLanes, to_float(join_halves<kLanes>(lower, upper)));
    });
  }
}

}  // namespace runtime::RUNTIME_ISA
