// Attention's 16-bit products on int8 tiles. Each side is split into its high bytes, which are
// signed, and its low ones. The four products of those give the vector kernel's sums to the bit.
#pragma once

#include "kernels/isa/amx.h"
#include "kernels/softmax.h"
#include "kernels/x86/byte_runs.h"

namespace runtime::avx512 {

template <class Tiles>
class TileAttention {
 public:
  static bool takes(const Attend& job) {
    return job.query_count >= kMinQueries && job.rows == nullptr &&
           job.query_count * (job.key_width + job.value_width) >= kMinColumns &&
           greater(job.key_width, job.value_width) <= kMaxWidth;
  }

  static void attend(const Attend& job, Prefetch& prefetch) {
    [[maybe_unused]] const typename Tiles::Configured configured;
    TileAttention page(job);
    const SoftmaxStack stack(job, prefetch);
    for (int first = 0; first < job.query_count; first += kTileRows) {
      const int rows = lesser(kTileRows, job.query_count - first);
      stack.push(first, rows, [&](int visible, float* softmaxes) {
        page.attend_tile(first, rows, visible, softmaxes, prefetch);
      });
    }
  }

 private:
  // With fewer queries, or columns in all of them, the vector kernel is faster.
  static constexpr int kMinQueries = 32;
  static constexpr int kMinColumns = 16 << 10;
  static constexpr int kMaxWidth = 768;
  static constexpr ptrdiff_t kDepth = kTileRowBytes;  // terms in a tile's row
  static_assert(kDepth == kPageTokens);

  // 64 terms of 16 rows or columns. Both sides interleave their first 32 with their second alike.
  struct Planes {
    I32 high[kTileRows];
    I32 low[kTileRows];

    RUNTIME_INLINE void split(ptrdiff_t row, const float* first, const float* second) {
      const I32 a = load_words(first);
      const I32 b = second != nullptr ? load_words(second) : I32{};
      const __m512i order = _mm512_set4_epi32(0x0e000c00, 0x0a000800, 0x06000400, 0x02000000);
      high[row] = high_bytes(a, b);
      low[row] = lanes(_mm512_mask_shuffle_epi8(raw(a), 0xaaaaaaaaaaaaaaaa, raw(b), order));
    }
  };

  // The next `lines` of a range, or of a list of ranges.
  RUNTIME_INLINE static void fetch(Prefetch& prefetch, int lines) {
    for (; lines > 0; lines -= 2) {
      if (prefetch.later != nullptr && prefetch.next >= prefetch.end) prefetch = *prefetch.later;
      prefetch_line<2>(prefetch);
    }
  }

  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): only the planes in use are written
  explicit TileAttention(const Attend& job)
      : job_(job), depths_(ceil_div<ptrdiff_t>(job.key_width, kDepth)) {
    for (ptrdiff_t depth = 0; depth < depths_; ++depth)
      split_strip(job.keys + depth * kDepth / 2 * kStrip, is_whole(depth), keys_ + depth, depths_);
    for (ptrdiff_t column = 0; column < job.value_width; column += kStrip)
      split_strip(job.values + kPageTokens + column * (kPageTokens / 2), true,
                  values_ + column / kLanes, 1);
  }

  bool is_whole(ptrdiff_t depth) const { return (depth + 1) * kDepth <= job_.key_width; }

  // 32 rows of 64 words, or only the first 16, as four Planes.
  static void split_strip(const float* strip, bool whole, Planes* target, ptrdiff_t stride) {
    for (ptrdiff_t row = 0; row < kTileRows; ++row, strip += kStrip) {
      unroll<kStripVectors>([&]<int V>() RUNTIME_INLINE {
        const float* words = strip + ptrdiff_t{V} * kLanes;
        target[V * stride].split(row, words, whole ? words + kTileRows * kStrip : nullptr);
      });
    }
  }

  // Rows past the last keep what they held: each row's sums are its own, and those are dropped.
  [[gnu::noinline]] void attend_tile(ptrdiff_t first, ptrdiff_t rows, int visible, float* softmaxes,
                                     Prefetch& upcoming) {
    const ptrdiff_t key_width = job_.key_width;
    const ptrdiff_t value_vectors = job_.value_width / kLanes;
    Prefetch prefetch = upcoming;
    const ptrdiff_t bytes =
        (prefetch.end - prefetch.next) *
        (prefetch.later == nullptr ? 1 : ceil_div<ptrdiff_t>(kPageTokens * rows, job_.query_count));
    const auto lines =
        static_cast<int>(ceil_div(bytes, (kStripVectors * depths_ + value_vectors) * kCacheLine));

    Planes sides[kMaxWidth / kDepth];
    for (ptrdiff_t depth = 0; depth < depths_; ++depth) {
      const float* query = job_.queries + first * key_width + depth * kDepth / 2;
      const bool whole = is_whole(depth);
      for (ptrdiff_t r = 0; r < rows; ++r, query += key_width)
        sides[depth].split(r, query, whole ? query + kLanes : nullptr);
    }
    alignas(64) Scores scores[kTileRows];
    multiply(sides, rows, keys_, ceil_div(visible, kLanes), depths_, prefetch, lines,
             [&](ptrdiff_t r, ptrdiff_t key, F32 sums)
                 RUNTIME_INLINE { store_unaligned(&scores[r][key], sums); });
    float scales[kTileRows];
    weigh(job_, first, rows, scores, softmaxes, scales);

    for (ptrdiff_t r = 0; r < rows; ++r) sides[0].split(r, scores[r], scores[r] + kLanes);
    const ptrdiff_t stride = job_.value_width + kSoftmaxTail;
    multiply(sides, rows, values_, value_vectors, 1, prefetch, lines,
             [&](ptrdiff_t r, ptrdiff_t column, F32 sums) RUNTIME_INLINE {
               store_unaligned(softmaxes + r * stride + column, sums * scales[r]);
             });
    upcoming = prefetch;
  }

  // Calls `take(row, column, sums)` for each vector, while the tiles work on the next. The sums
  // wrap as they are joined, and only their end must fit.
  template <class Take>
  RUNTIME_INLINE void multiply(const Planes* left, ptrdiff_t rows, const Planes* right,
                               ptrdiff_t vectors, ptrdiff_t depths, Prefetch& prefetch, int lines,
                               Take&& take) {
    I32 sums[3][kTileRows];  // of high by high, high by low, and low by low
    ptrdiff_t joined = rows;
    const auto join = [&](ptrdiff_t vector, ptrdiff_t count) RUNTIME_INLINE {
#pragma GCC unroll 1
      for (const ptrdiff_t end = lesser(joined + count, rows); joined < end; ++joined) {
        const ptrdiff_t r = joined;
        take(r, vector * kLanes, to_float((((sums[0][r] << 8) + sums[1][r]) << 8) + sums[2][r]));
      }
    };
    const ptrdiff_t share = ceil_div<ptrdiff_t>(rows, 4 * depths);
    for (ptrdiff_t vector = 0; vector < vectors; ++vector) {
      unroll<3>([&]<int T>() RUNTIME_INLINE { tiles_.template zero<T>(); });
      for (ptrdiff_t depth = 0; depth < depths; ++depth, ++right) {
        const bool loads_left = depths > 1 || vector == 0;
        if (loads_left) tiles_.template load<4>(left[depth].high, kTileRowBytes);
        tiles_.template load<7>(right->low, kTileRowBytes);
        tiles_.template multiply<TileProduct::kUnsignedWeights, 1, 4, 7>();
        join(vector - 1, share);
        tiles_.template load<6>(right->high, kTileRowBytes);
        tiles_.template multiply<TileProduct::kSigned, 0, 4, 6>();
        join(vector - 1, share);
        if (loads_left) tiles_.template load<5>(left[depth].low, kTileRowBytes);
        tiles_.template multiply<TileProduct::kUnsigned, 2, 5, 7>();
        join(vector - 1, share);
        tiles_.template multiply<TileProduct::kUnsignedInput, 1, 5, 6>();
        join(vector - 1, share);
        fetch(prefetch, lines);
      }
      joined = 0;
      tiles_.template store<0>(sums[0], kTileRowBytes);
      tiles_.template store<2>(sums[2], kTileRowBytes);
      tiles_.template store<1>(sums[1], kTileRowBytes);
    }
    join(vectors - 1, rows);
  }

  const Attend job_;
  const ptrdiff_t depths_;
  Planes keys_[kStripVectors * kMaxWidth / kDepth];  // [vector of keys][depth]
  Planes values_[kMaxWidth / kLanes];
  Tiles tiles_;
};

}  // namespace runtime::avx512
