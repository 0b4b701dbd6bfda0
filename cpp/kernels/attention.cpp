// Attention of many queries to one page, with an online softmax. Lanes are keys or value columns,
// never queries, so a query's result does not depend on which others share its tile.
#include "kernels/simd.h"

namespace runtime::RUNTIME_ISA {
namespace {

constexpr ptrdiff_t kStrip = 64;  // floats in a row of packed keys or values
constexpr int kStripVectors = kStrip / kLanes;

// out[r][0:64] = out[r][0:64] * keep[r] + a[r][0:depth] · strip[0:depth][0:64]; no `keep` means 0.
template <int Rows>
RUNTIME_INLINE inline void multiply_strip(const float* a, ptrdiff_t a_stride, const float* strip,
                                          int depth, const float* keep, float* out,
                                          ptrdiff_t out_stride, Prefetch& prefetch) {
  // Fewer rows leave room for more vectors, which hide the multiply-add's latency.
  constexpr int kVectors =
      kAttentionTile.vectors * (Rows <= 2 && kAttentionTile.vectors < kStripVectors ? 2 : 1);
  const auto each = [](auto&& body) RUNTIME_INLINE {
    unroll<Rows * kVectors>([&]<int I>() RUNTIME_INLINE { body(I / kVectors, I % kVectors); });
  };
  for (ptrdiff_t column = 0; column < kStrip; column += ptrdiff_t{kVectors} * kLanes) {
    F32 sums[Rows][kVectors];
    each([&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
      sums[r][v] = keep == nullptr
                       ? F32{}
                       : load_floats(out + r * out_stride + column + v * kLanes) * keep[r];
    });
    for (ptrdiff_t k = 0; k < depth; ++k) {
      prefetch_line(prefetch);
      each([&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
        sums[r][v] =
            multiply_add(splat(a[r * a_stride + k]),
                         load_floats(strip + k * kStrip + column + v * kLanes), sums[r][v]);
      });
    }
    each([&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
      store_unaligned(out + r * out_stride + column + v * kLanes, sums[r][v]);
    });
  }
}

// Turns scores into weights, updates the softmax's tail, and returns what its old sum is worth.
RUNTIME_INLINE inline float weigh(float* scores, int visible, float* tail) {
  F32 x[kStripVectors];
  F32 largest = splat(tail[0]);
  unroll<kStripVectors>([&]<int V>() RUNTIME_INLINE {
    x[V] = load_floats(scores + ptrdiff_t{V} * kLanes);
    if (visible < kPageTokens)
      x[V] = lane_numbers() < visible - V * kLanes ? x[V] : splat(2 * kNoScore);
    largest = max(largest, x[V]);
  });
  largest = lane_max(largest);
  F32 total{};
  unroll<kStripVectors>([&]<int V>() RUNTIME_INLINE {
    const F32 weights = power_of_two(x[V] - largest);
    store_unaligned(scores + ptrdiff_t{V} * kLanes, weights);
    total += weights;
  });
  const float keep = power_of_two(tail[0] - largest)[0];
  tail[0] = largest[0];
  tail[1] = tail[1] * keep + lane_sum(total)[0];
  return keep;
}

template <int Rows>
[[gnu::noinline]] void attend_tile(const Attend& job, ptrdiff_t first, Prefetch& upcoming) {
  const int depth = lesser(kPageTokens, job.positions[first + Rows - 1] - job.first_position + 1);
  if (depth <= 0) return;
  Prefetch prefetch = upcoming;
  const ptrdiff_t stride = job.value_width + kSoftmaxTail;
  float* softmax = job.softmax + first * stride;
  alignas(64) float scores[Rows][kPageTokens];
  float keep[Rows];
  multiply_strip<Rows>(job.queries + first * job.key_width, job.key_width, job.keys, job.key_width,
                       nullptr, scores[0], kPageTokens, prefetch);
  for (ptrdiff_t r = 0; r < Rows; ++r) {
    keep[r] = weigh(scores[r], job.positions[first + r] - job.first_position + 1,
                    softmax + r * stride + job.value_width);
  }
  for (ptrdiff_t column = 0; column < job.value_width; column += kStrip) {
    multiply_strip<Rows>(scores[0], kPageTokens, job.values + column * kPageTokens, depth, keep,
                         softmax + column, stride, prefetch);
  }
  upcoming = prefetch;
}

void attend(const Attend& job, Prefetch& prefetch) {
  for_each_tile<kAttentionTile.rows>(job.query_count, [&]<int Rows>(int first) RUNTIME_INLINE {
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
