// Attention to kI16 rows where they lie, for queries too few to repay packing them.
// The sums are of whole numbers, so they are those of the packed page.
#include "kernels/softmax.h"

namespace runtime::RUNTIME_ISA {
namespace {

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

// The scores of kLanes keys, from `first_key`. Lanes are channels.
template <int Rows>
[[gnu::noinline]] void score_keys(const Attend& job, ptrdiff_t first, ptrdiff_t first_key,
                                  Scores* scores, RunFetcher& upcoming) {
  constexpr int kKeys = lesser(kLanes, vectors_for(Rows));
  RunFetcher fetcher = upcoming;
  const ptrdiff_t width = job.key_width;
  const float* queries = job.queries + first * width;
  I32 products[Rows][kLanes];
  for (ptrdiff_t key = 0; key < kLanes; key += kKeys) {
    PairDot sums[Rows][kKeys];
    const uint8_t* const* keys = job.rows + first_key + key;
    ptrdiff_t word = 0;
    do {
      fetcher.step();
      for_each_sum<Rows, kKeys>([&](ptrdiff_t r, ptrdiff_t k) RUNTIME_INLINE {
        sums[r][k].add(load_words(queries + r * width + word),
                       load_words(keys[k] + kI16Codes + 4 * word));
      });
      word += kLanes;
    } while (word < width / 2);
    for_each_sum<Rows, kKeys>([&](ptrdiff_t r, ptrdiff_t k)
                                  RUNTIME_INLINE { products[r][key + k] = sums[r][k].finish(); });
  }
  for (int r = 0; r < Rows; ++r) {
    I32 vectors[kLanes];
    unroll<kLanes>([&]<int I>() RUNTIME_INLINE { vectors[I] = products[r][I]; });
    store_unaligned(&scores[r][first_key], to_float(add_up_each(vectors)));
  }
  upcoming = fetcher;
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

// One register tile of queries pairs the values in registers.
template <int Rows>
[[gnu::noinline]] void attend_few(const Attend& shared, int visible, float* softmaxes,
                                  Prefetch prefetch) {
  constexpr int kVectors = vectors_for(Rows);
  const Attend job = shared;
  RunFetcher upcoming{prefetch, kPageTokens};
  alignas(64) Scores weights[Rows];
  for (int key = 0; key < visible; key += kLanes)
    score_keys<Rows>(shared, 0, key, weights, upcoming);
  float scales[Rows];
  weigh(shared, 0, Rows, weights, softmaxes, scales);

  RunFetcher fetcher = upcoming;
  for (ptrdiff_t column = 0; column < job.value_width; column += ptrdiff_t{kVectors} * kLanes) {
    const ptrdiff_t offset = kI16Codes + 2 * (job.value_column + column);
    PairDot sums[Rows][kVectors];
    ptrdiff_t pair = 0;
    do {
      fetcher.step();
      I32 values[kVectors];
      unroll<kVectors / 2>([&]<int V>() RUNTIME_INLINE {
        const auto even = load_unaligned<I16>(job.rows[2 * pair] + offset + V * sizeof(I16));
        const auto odd = load_unaligned<I16>(job.rows[2 * pair + 1] + offset + V * sizeof(I16));
        values[2 * V] = pair_halves<0>(even, odd);
        values[2 * V + 1] = pair_halves<1>(even, odd);
      });
      for_each_sum<Rows, kVectors>([&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
        sums[r][v].add(splat(load_unaligned<int32_t>(&weights[r][pair])), values[v]);
      });
    } while (2 * ++pair < visible);
    for_each_sum<Rows, kVectors / 2>([&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
      const I32 lower = sums[r][2 * v].finish();
      const I32 upper = sums[r][2 * v + 1].finish();
      float* out = softmaxes + r * (job.value_width + kSoftmaxTail) + column + 2 * v * kLanes;
      store_unaligned(out, to_float(join_halves<0>(lower, upper)) * scales[r]);
      store_unaligned(out + kLanes, to_float(join_halves<kLanes>(lower, upper)) * scales[r]);
    });
  }
}

template <int Rows>
[[gnu::noinline]] void sum_strip(const Scores* weights, const float* scales, const float* strip,
                                 int visible, float* out, ptrdiff_t stride, Prefetch& upcoming) {
  Prefetch prefetch = upcoming;
  multiply_strip<Rows>(weights[0], kPageTokens, strip, ceil_div(visible, 2), kStrip, prefetch,
                       [&](ptrdiff_t r, ptrdiff_t column, F32 sums) RUNTIME_INLINE {
                         store_unaligned(out + r * stride + column, sums * scales[r]);
                       });
  upcoming = prefetch;
}

// A few tiles take turns at some keys, and then at a strip of values that is packed for them, while
// those are in the first-level cache. Each turn fetches its share of what comes next.
void attend_several(const Attend& job, int first, int rows, int visible, float* softmaxes,
                    Prefetch& prefetch) {
  const int tiles = ceil_div(rows, kAttentionTile.rows);
  const uint8_t* end = prefetch.end;
  const bool is_scattered = prefetch.later != nullptr;
  const ptrdiff_t share =
      ceil_div(end - prefetch.next, tiles * (kStripVectors + job.value_width / kStrip));
  RunFetcher fetcher{prefetch, 0};
  const auto in_turns = [&](auto turn) RUNTIME_INLINE {
    for_each_tile<kAttentionTile.rows>(rows, [&]<int Rows>(int row) RUNTIME_INLINE {
      fetcher.runs = ceil_div(kLanes, tiles);
      Prefetch& piece = fetcher.prefetch;
      if (!is_scattered) piece.end = piece.next + lesser(share, end - piece.next);
      turn.template operator()<Rows>(row);
    });
  };

  alignas(64) Scores weights[kMaxWeighedRows];
  for (int key = 0; key < visible; key += kLanes) {
    in_turns([&]<int Rows>(int row) RUNTIME_INLINE {
      score_keys<Rows>(job, first + row, key, weights + row, fetcher);
    });
  }
  float scales[kMaxWeighedRows];
  weigh(job, first, rows, weights, softmaxes, scales);
  const ptrdiff_t stride = job.value_width + kSoftmaxTail;
  for (ptrdiff_t column = 0; column < job.value_width; column += kStrip) {
    alignas(64) float strip[kStrip * kPageTokens / 2];
    const ptrdiff_t offset = kI16Codes + 2 * (job.value_column + column);
    for (ptrdiff_t key = 0; key < visible; key += 2)
      pair_values(job.rows[key] + offset, job.rows[key + 1] + offset, kStrip,
                  strip + key / 2 * kStrip);
    in_turns([&]<int Rows>(int row) RUNTIME_INLINE {
      sum_strip<Rows>(weights + row, scales + row, strip, visible,
                      softmaxes + row * stride + column, stride, fetcher.prefetch);
    });
  }
  prefetch = fetcher.prefetch;
}

}  // namespace

void attend_in_place(const Attend& job, Prefetch& prefetch) {
  const SoftmaxStack stack(job, prefetch);
  for (int first = 0; first < job.query_count; first += kMaxWeighedRows) {
    const int rows = lesser(kMaxWeighedRows, job.query_count - first);
    stack.push(first, rows, [&](int visible, float* softmaxes) RUNTIME_INLINE {
      if (job.query_count > kAttentionTile.rows)
        return attend_several(job, first, rows, visible, softmaxes, prefetch);
      for_each_tile<kAttentionTile.rows>(rows, [&]<int Rows>(int) RUNTIME_INLINE {
        attend_few<Rows>(job, visible, softmaxes, prefetch);
      });
    });
  }
}

}  // namespace runtime::RUNTIME_ISA
