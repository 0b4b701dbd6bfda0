// Gathering chosen rows, scoring an indexer's keys, and pooling rows into one.
#include "kernels/strip.h"

namespace runtime::RUNTIME_ISA {
namespace {

// kI16 rows hold the pairs that the product wants, so keys are only transposed, a word at a time.
void gather_keys(const uint8_t* const* rows, int count, int width, float* keys) {
  const ptrdiff_t words = width / 2;
  for (ptrdiff_t first = 0; first < count; first += kLanes) {
    for (ptrdiff_t word = 0; word < words; word += kLanes) {
      F32 tile[kLanes];
      unroll<kLanes>([&]<int Key>() RUNTIME_INLINE {
        tile[Key] = load_floats(rows[first + Key] + kI16Codes + 4 * word);
      });
      transpose(tile);
      unroll<kLanes>([&]<int I>() RUNTIME_INLINE {
        store_unaligned(keys + (word + I) * kStrip + first, tile[I]);
      });
    }
  }
  for (int key = 0; key < count; ++key)
    keys[words * kStrip + key] = load_unaligned<float>(rows[key]);
}

void gather_values(const uint8_t* const* rows, int count, int column, int width, float* values) {
  for (int key = 0; key < count; ++key) values[key] = load_unaligned<float>(rows[key]);
  for (ptrdiff_t key = 0; key < count; key += 2) {
    const uint8_t* even = rows[key] + kI16Codes + 2 * column;
    const uint8_t* odd = rows[key + 1] + kI16Codes + 2 * column;
    float* target = values + kPageTokens + key / 2 * kStrip;
    for (ptrdiff_t strip = 0; strip < width; strip += kStrip) {
      pair_values(even + 2 * strip, odd + 2 * strip, width - strip,
                  target + strip * (kPageTokens / 2));
    }
  }
}

// Heads are added in their order, so a score does not depend on the tile that it falls in.
template <int Rows, int Vectors>
[[gnu::noinline]] void score_tile(const ScoreKeys& job, ptrdiff_t first, Prefetch& upcoming) {
  Prefetch prefetch = upcoming;
  const ptrdiff_t width = job.key_width;
  const float* queries = job.queries + first * width;
  const F32 least = splat(job.relu ? 0 : kNoScore);
  int32_t* totals[Rows];
  for (int r = 0; r < Rows; ++r) totals[r] = job.ranks + (first + r) / job.heads * kStrip;
  multiply_strip<Rows, Vectors>(queries, width, job.keys, width / 2, job.key_count, prefetch,
                                [&](ptrdiff_t r, ptrdiff_t key, F32 sums) RUNTIME_INLINE {
                                  const F32 weight = splat(queries[r * width + width / 2]);
                                  const F32 total = load_floats(totals[r] + key);
                                  store_unaligned(totals[r] + key,
                                                  multiply_add(max(sums, least), weight, total));
                                });
  upcoming = prefetch;
}

void score_keys(const ScoreKeys& job, Prefetch& prefetch) {
  const ptrdiff_t count = job.query_count / job.heads * kStrip;
  for (ptrdiff_t i = 0; i < count; i += kLanes) store_unaligned(job.ranks + i, F32{});
  // Each tile fetches its share of the next keys, or the first would wait for memory. A share is
  // half as much again as even, since it stops where a run does.
  const ptrdiff_t share = ceil_div(3 * kPageTokens * job.key_width, job.query_count);
  for_each_tile<kAttentionTile.rows>(job.query_count, [&]<int Rows>(int first) RUNTIME_INLINE {
    if (prefetch.later != nullptr && prefetch.next >= prefetch.end) prefetch = *prefetch.later;
    const bool is_only = Rows == job.query_count;
    Prefetch piece = prefetch;
    if (!is_only) piece = {piece.next, piece.next + lesser(share * Rows, piece.end - piece.next)};
    constexpr int kWide = vectors_for(Rows);
    if (job.key_count > kStrip - kScoredKeys) {
      score_tile<Rows, kWide>(job, first, piece);
    } else {
      score_tile<Rows, lesser(kWide, kScoredKeys / kLanes)>(job, first, piece);
    }
    prefetch.next = piece.next;
  });
  const float* scales = job.keys + job.key_width / 2 * kStrip;
  for (ptrdiff_t i = 0; i < count; i += kLanes) {
    if (i % kStrip >= job.key_count) continue;
    const I32 bits = as_int(load_floats(job.ranks + i) * load_floats(scales + i % kStrip));
    store_unaligned(job.ranks + i, bits < 0 ? -(bits & 0x7fffffff) : bits);
  }
}

int count_above(const int32_t* ranks, int count, int32_t bound) {
  I32 totals{};
  int i = 0;
#pragma GCC unroll 4
  for (; i + kLanes <= count; i += kLanes) totals -= load_words(ranks + i) > bound;
  int total = lane_sum(totals)[0];
  for (; i < count; ++i) total += ranks[i] > bound;
  return total;
}

int32_t highest_rank(const int32_t* ranks, int count) {
  const auto higher = [](I32 a, I32 b) { return a > b ? a : b; };
  I32 best = splat(ranks[0]);
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) best = higher(best, load_words(ranks + i));
  int32_t highest = across_lanes(best, higher)[0];
  for (; i < count; ++i) highest = greater(highest, ranks[i]);
  return highest;
}

void pool_row(const float* values, const float* logits, int width, float* pool) {
  constexpr float kLog2E = 1.44269504F;
  float* totals = pool + width;
  float* largest = totals + width;
  for (int i = 0; i < width; i += kLanes) {
    const F32 logit = load_floats(logits + i) * kLog2E;
    const F32 raised = max(load_floats(largest + i), logit);
    const F32 keep = power_of_two(load_floats(largest + i) - raised);
    const F32 take = power_of_two(logit - raised);
    store_unaligned(pool + i,
                    multiply_add(load_floats(values + i), take, load_floats(pool + i) * keep));
    store_unaligned(totals + i, multiply_add(load_floats(totals + i), keep, take));
    store_unaligned(largest + i, raised);
  }
}

}  // namespace

void add_sparse_kernels(Kernels& kernels) {
  kernels.gather_keys = gather_keys;
  kernels.gather_values = gather_values;
  kernels.score_keys = score_keys;
  kernels.count_above = count_above;
  kernels.highest_rank = highest_rank;
  kernels.pool_row = pool_row;
}

}  // namespace runtime::RUNTIME_ISA
