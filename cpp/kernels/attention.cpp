// Attention of many queries to one page. Lanes are keys or value columns, never queries, so a
// query's result does not depend on which others share its tile.
#include "kernels/softmax.h"

namespace runtime::RUNTIME_ISA {
namespace {

// Adding this leaves a small float's nearest whole number in its low bits.
constexpr float kRounder = 0x1.8p23F;

// 2^x to a relative 4e-6, for x up to 1. It stops at 2^-64, so that no product is subnormal.
RUNTIME_INLINE inline F32 weight_of(F32 x) {
  const F32 clamped = max(splat(-64.0F), x);
  const F32 rounded = clamped + (kRounder + 127);
  const F32 fraction = clamped - (rounded - (kRounder + 127));
  F32 series = splat(9.570097e-3F);
  series = multiply_add(series, fraction, splat(5.591786e-2F));
  series = multiply_add(series, fraction, splat(2.4024745e-1F));
  series = multiply_add(series, fraction, splat(6.931218e-1F));
  series = multiply_add(series, fraction, splat(9.9999926e-1F));
  return series * as_float(as_int(rounded) << 23);
}

// 2^x for a whole x of 0 or less.
inline float whole_power(float x) {
  return x > -64 ? __builtin_bit_cast(float, (static_cast<int32_t>(x) + 127) << 23) : 0;
}

RUNTIME_INLINE inline void merge(const float* earlier, const float* later, ptrdiff_t width,
                                 float* total) {
  const float exponent = greater(earlier[width], later[width]);
  const float keep = whole_power(earlier[width] - exponent);
  const float take = whole_power(later[width] - exponent);
  for (ptrdiff_t strip = 0; strip < width; strip += kStrip) {
    unroll<kStripVectors>([&]<int V>() RUNTIME_INLINE {
      const ptrdiff_t i = strip + ptrdiff_t{V} * kLanes;
      store_unaligned(total + i, multiply_add(load_floats(later + i), splat(take),
                                              load_floats(earlier + i) * keep));
    });
  }
  total[width + 1] = earlier[width + 1] * keep + later[width + 1] * take;
  total[width] = exponent;
}

}  // namespace

[[gnu::noinline]] void merge_softmaxes(const float* earlier, const float* later, int count,
                                       int value_width, float* total) {
  const ptrdiff_t stride = value_width + kSoftmaxTail;
  for (ptrdiff_t at = 0; at < count * stride; at += stride)
    merge(earlier + at, later + at, value_width, total + at);
}

// Each step is taken for every row before the next, as one row alone is a chain of latencies.
[[gnu::noinline]] void weigh(const Attend& shared, ptrdiff_t first, ptrdiff_t rows, Scores* scores,
                             float* softmaxes, float* scales) {
  const Attend job = shared;
  const float* key_scales = job.keys + ptrdiff_t{job.key_width} / 2 * kPageTokens;
  const auto visible_to = [&](ptrdiff_t r) {
    return job.positions[first + r] - job.first_position + 1;
  };
  const bool masks = visible_to(0) < kPageTokens || visible_to(rows - 1) > job.window;
  constexpr float kMasked = 2 * kNoScore;
  F32 factors[kMaxWeighedRows];
  for (ptrdiff_t r = 0; r < rows; ++r) {
    const float query_scale = job.queries[(first + r) * job.key_width + job.key_width / 2];
    F32 largest = splat(kNoScore);
    unroll<kStripVectors>([&]<int V>() RUNTIME_INLINE {
      constexpr int kKey = V * kLanes;
      F32 x = load_floats(&scores[r][kKey]) * (load_floats(key_scales + kKey) * query_scale);
      if (masks) [[unlikely]] {
        const int visible = visible_to(r) - kKey;
        x = lane_numbers() < visible ? x : splat(kMasked);
        x = lane_numbers() < greater(0, visible) - job.window ? splat(kMasked) : x;
      }
      store_unaligned(&scores[r][kKey], x);
      largest = max(largest, x);
    });
    largest = lane_max(largest);
    factors[r] = largest * largest < 0x1p46F ? to_float(round_to_int(largest)) : largest;
  }
  for (ptrdiff_t r = 0; r < rows; ++r) {
    F32 total{};
    F32 scaled_total{};
    unroll<kStripVectors>([&]<int V>() RUNTIME_INLINE {
      constexpr int kKey = V * kLanes;
      const F32 x = load_floats(&scores[r][kKey]);
      F32 weights = weight_of(x - factors[r]);
      F32 scaled = weights * load_floats(job.values + kKey);
      // A masked value may be left over from another sequence, and need not be finite.
      if (masks) [[unlikely]] {
        weights = x == kMasked ? F32{} : weights;
        scaled = x == kMasked ? F32{} : scaled;
      }
      store_unaligned(&scores[r][kKey], scaled);
      total += weights;
      scaled_total += scaled;
    });
    // Both totals cross the lanes together: one in each half.
    exchange_blocks<kLanes / 2>(total, scaled_total);
    const F32 totals =
        across_lanes<kLanes / 4>(total + scaled_total, [](F32 a, F32 b) { return a + b; });
    float* tail = softmaxes + r * (job.value_width + kSoftmaxTail) + job.value_width;
    tail[0] = factors[r][0];
    tail[1] = totals[0];
    const float mass = totals[kLanes / 2];
    scales[r] = mass * (1 / kFixedLength);
    factors[r] = splat(mass > 1e-30F ? kFixedLength / mass : 0);
  }
  for (ptrdiff_t r = 0; r < rows; ++r) {
    unroll<kStripVectors / 2>([&]<int V>() RUNTIME_INLINE {
      const auto code = [&](ptrdiff_t vector) RUNTIME_INLINE {
        const F32 scaled = load_floats(&scores[r][vector * kLanes]);
        return as_int(multiply_add(scaled, factors[r], splat(kRounder)));
      };
      store_unaligned(&scores[r][ptrdiff_t{V} * kLanes], low_halves(code(2 * V), code(2 * V + 1)));
    });
  }
}

[[gnu::noinline]] void see_nothing(float* softmaxes, int count, ptrdiff_t value_width) {
  for (int r = 0; r < count; ++r, softmaxes += value_width + kSoftmaxTail) {
    for (ptrdiff_t i = 0; i < value_width + kSoftmaxTail; i += kLanes)
      store_unaligned(softmaxes + i, F32{});
    softmaxes[value_width] = kNoScore;
  }
}

namespace {

template <int Rows>
[[gnu::noinline]] void attend_tile(const Attend& shared, ptrdiff_t first, int visible,
                                   float* softmaxes, Prefetch& upcoming) {
  const Attend job = shared;
  Prefetch prefetch = upcoming;
  // Each pass over a strip fetches one scattered row, so a tile stops once it has had its share.
  int passes =
      prefetch.later != nullptr ? ceil_div(kPageTokens * Rows, job.query_count) : INT32_MAX;
  const auto end_product = [&]() RUNTIME_INLINE {
    if (passes > 0) upcoming = prefetch;
    passes -= kStripVectors / vectors_for(Rows);
    if (passes <= 0) prefetch = {};
  };
  alignas(64) Scores scores[Rows];
  multiply_strip<Rows>(job.queries + first * job.key_width, job.key_width, job.keys,
                       job.key_width / 2, visible, prefetch,
                       [&](ptrdiff_t r, ptrdiff_t key, F32 sums)
                           RUNTIME_INLINE { store_unaligned(&scores[r][key], sums); });
  end_product();
  float scales[Rows];
  weigh(shared, first, Rows, scores, softmaxes, scales);

  const ptrdiff_t stride = job.value_width + kSoftmaxTail;
  for (ptrdiff_t strip = 0; strip < job.value_width; strip += kStrip) {
    multiply_strip<Rows>(
        scores[0], kPageTokens, job.values + kPageTokens + strip * (kPageTokens / 2),
        ceil_div(visible, 2), kStrip, prefetch,
        [&](ptrdiff_t r, ptrdiff_t column, F32 sums) RUNTIME_INLINE {
          store_unaligned(softmaxes + r * stride + strip + column, sums * scales[r]);
        });
    end_product();
  }
}

void attend(const Attend& job, Prefetch& prefetch) {
  if (job.rows != nullptr) return attend_in_place(job, prefetch);
  const SoftmaxStack stack(job, prefetch);
  for_each_tile<kAttentionTile.rows>(job.query_count, [&]<int Rows>(int first) RUNTIME_INLINE {
    stack.push(first, Rows, [&](int visible, float* softmaxes) RUNTIME_INLINE {
      attend_tile<Rows>(job, first, visible, softmaxes, prefetch);
    });
  });
}

}  // namespace

void add_attention(Kernels& kernels) {
  kernels.attend = attend;
  kernels.merge_softmaxes = merge_softmaxes;
}

}  // namespace runtime::RUNTIME_ISA
