// Attention of many queries to one page, with an online softmax. Lanes are keys or value columns,
// never queries, so a query's result does not depend on which others share its tile.
#include "kernels/strip.h"

namespace runtime::RUNTIME_ISA {
namespace {

// A query's new sum of values is keep * the old one + scale * this page's fixed-point one.
struct Blend {
  float keep;
  float scale;
};

// Each step is taken for every row before the next, as one row alone is a chain of latencies.
// Replaces each row of scores by fixed-point weights, and updates the tails of the softmaxes.
template <int Rows>
RUNTIME_INLINE inline void weigh(const Attend& job, ptrdiff_t first,
                                 float (&scores)[Rows][kPageTokens], Blend (&blends)[Rows]) {
  const float* key_scales = job.keys + ptrdiff_t{job.key_width} / 2 * kPageTokens;
  const auto tail = [&](ptrdiff_t r) {
    return job.softmax + (first + r) * (job.value_width + kSoftmaxTail) + job.value_width;
  };
  F32 factors[Rows];
  for (int r = 0; r < Rows; ++r) {
    const float query_scale = job.queries[(first + r) * job.key_width + job.key_width / 2];
    const int visible = job.positions[first + r] - job.first_position + 1;
    F32 largest = splat(tail(r)[0]);
    unroll<kStripVectors>([&]<int V>() RUNTIME_INLINE {
      constexpr int kKey = V * kLanes;
      F32 x = load_floats(&scores[r][kKey]) * (load_floats(key_scales + kKey) * query_scale);
      if (visible < kPageTokens) x = lane_numbers() < visible - kKey ? x : splat(2 * kNoScore);
      if (visible > job.window)
        x = lane_numbers() < visible - job.window - kKey ? splat(2 * kNoScore) : x;
      store_unaligned(&scores[r][kKey], x);
      largest = max(largest, x);
    });
    factors[r] = lane_max(largest);
  }
  for (int r = 0; r < Rows; ++r) {
    F32 total{};
    F32 scaled_total{};
    unroll<kStripVectors>([&]<int V>() RUNTIME_INLINE {
      constexpr int kKey = V * kLanes;
      const F32 weights = power_of_two(load_floats(&scores[r][kKey]) - factors[r]);
      // A masked value may be left over from another sequence, and need not be finite.
      const F32 scaled = weights == 0 ? weights : weights * load_floats(job.values + kKey);
      store_unaligned(&scores[r][kKey], scaled);
      total += weights;
      scaled_total += scaled;
    });
    // Both totals cross the lanes together: one in each half.
    exchange_blocks<kLanes / 2>(total, scaled_total);
    const F32 totals =
        across_lanes<kLanes / 4>(total + scaled_total, [](F32 a, F32 b) { return a + b; });
    const float keep = power_of_two(tail(r)[0] - factors[r])[0];
    tail(r)[0] = factors[r][0];
    tail(r)[1] = tail(r)[1] * keep + totals[0];
    const float mass = totals[kLanes / 2];
    blends[r] = {keep, mass * (1 / kFixedLength)};
    factors[r] = splat(mass > 1e-30F ? kFixedLength / mass : 0);
  }
  for (int r = 0; r < Rows; ++r) {
    unroll<kStripVectors>([&]<int V>() RUNTIME_INLINE {
      constexpr int kKey = V * kLanes;
      store_u16(reinterpret_cast<uint8_t*>(&scores[r][kKey / 2]),
                round_to_int(load_floats(&scores[r][kKey]) * factors[r]));
    });
  }
}

template <int Rows>
[[gnu::noinline]] void attend_tile(const Attend& shared, ptrdiff_t first, Prefetch& upcoming) {
  const Attend job = shared;
  const int visible = lesser(kPageTokens, job.positions[first + Rows - 1] - job.first_position + 1);
  const int forgotten = job.positions[first] - job.first_position + 1 - job.window;
  if (visible <= 0 || forgotten >= kPageTokens) return;
  Prefetch prefetch = upcoming;
  alignas(64) float scores[Rows][kPageTokens];
  multiply_strip<Rows>(job.queries + first * job.key_width, job.key_width, job.keys,
                       job.key_width / 2, prefetch,
                       [&](ptrdiff_t r, ptrdiff_t key, F32 sums)
                           RUNTIME_INLINE { store_unaligned(&scores[r][key], sums); });
  Blend blends[Rows];
  weigh<Rows>(job, first, scores, blends);

  const ptrdiff_t stride = job.value_width + kSoftmaxTail;
  for (ptrdiff_t strip = 0; strip < job.value_width; strip += kStrip) {
    float* softmax = job.softmax + first * stride + strip;
    multiply_strip<Rows>(scores[0], kPageTokens,
                         job.values + kPageTokens + strip * (kPageTokens / 2), ceil_div(visible, 2),
                         prefetch, [&](ptrdiff_t r, ptrdiff_t column, F32 sums) RUNTIME_INLINE {
                           float* place = softmax + r * stride + column;
                           store_unaligned(place,
                                           multiply_add(sums, splat(blends[r].scale),
                                                        load_floats(place) * blends[r].keep));
                         });
  }
  upcoming = prefetch;
}

void attend(const Attend& job, Prefetch& prefetch) {
  // Each tile fetches its share, or the first would wait for memory and the rest leave it idle.
  const uint8_t* end = prefetch.end;
  const bool is_scattered = prefetch.later != nullptr;  // and so comes in small pieces anyway
  const ptrdiff_t share = ceil_div<ptrdiff_t>(end - prefetch.next, job.query_count);
  for_each_tile<kAttentionTile.rows>(job.query_count, [&]<int Rows>(int first) RUNTIME_INLINE {
    if (!is_scattered) prefetch.end = end - share * (job.query_count - first - Rows);
    attend_tile<Rows>(job, first, prefetch);
  });
}

void merge_softmax(const float* later, int value_width, float* total) {
  const float largest = greater(total[value_width], later[value_width]);
  const F32 keep = power_of_two(splat(total[value_width] - largest));
  const F32 take = power_of_two(splat(later[value_width] - largest));
  for (int i = 0; i < value_width; i += kLanes) {
    store_unaligned(total + i,
                    multiply_add(load_floats(later + i), take, load_floats(total + i) * keep));
  }
  total[value_width] = largest;
  total[value_width + 1] = total[value_width + 1] * keep[0] + later[value_width + 1] * take[0];
}

}  // namespace

void add_attention(Kernels& kernels) {
  kernels.attend = attend;
  kernels.merge_softmax = merge_softmax;
}

}  // namespace runtime::RUNTIME_ISA
