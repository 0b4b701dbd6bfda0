#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "ops/cache/cache.h"

namespace runtime {

// The first `count` tokens of a page, for some queries of one head.
struct PageRows {
  int page;
  int head;
  int count;
  int queries;
};

// As Kernels::attend reads them.
struct PackedPage {
  const float* keys;
  const float* values;
  const uint8_t* const* rows = nullptr;
  int value_column = 0;
};

// What it takes to ready a page for a tile of queries, over one query's attention to it.
struct PackTime {
  double whole = 0;
  // If the rows can be used where they lie instead, what that adds for each query.
  double slowing = 0;

  bool skips_for(int queries) const;
  double for_tile(int queries) const { return skips_for(queries) ? in_place(queries) : whole; }
  bool operator==(const PackTime&) const = default;

 private:
  double in_place(int queries) const;
};

// Up to a page's worth of one head's rows, from anywhere in a sequence.
class GatheredRows {
 public:
  // `index_of(i)` numbers each among the sequence's rows.
  template <class IndexOf>
  void find(const Cache& cache, const int32_t* table, int head, int count, IndexOf index_of) {
    for (int i = 0; i < count; ++i) rows_[i] = cache.row(table, index_of(i), head);
    std::fill(rows_.begin() + count, rows_.end(), cache.rows(0, 0));
    count_ = count;
    row_bytes_ = cache.row_bytes();
  }

  int count() const { return count_; }
  const uint8_t* const* rows() const { return rows_.data(); }
  // Valid until the next call.
  Prefetch memory();

 private:
  std::array<const uint8_t*, kPageTokens> rows_;
  std::array<Prefetch, kPageTokens> runs_;
  int count_ = 0;
  ptrdiff_t row_bytes_ = 0;
};

// Where attention gets a page of keys and values from, packed for Kernels::attend.
class KeySource {
 public:
  virtual ~KeySource() = default;

  const Cache& cache() const { return *cache_; }
  int heads() const { return heads_; }
  int key_width() const { return key_width_; }      // with padding
  int value_width() const { return value_width_; }  // without
  virtual Prefetch memory_of(int page, int head) const;

  // How many queries should share one packing of a page.
  virtual int query_tile() const = 0;
  virtual PackTime pack_time() const = 0;
  virtual Cost pack_cost(int keys, int queries) const;
  Cost attend_cost(int keys, int queries) const;
  virtual size_t scratch_bytes() const { return 0; }
  // `keys` and `values` are room for the result, if it is not in the cache already.
  virtual PackedPage pack(const PageRows& rows, float* keys, float* values, uint8_t* scratch,
                          Prefetch& prefetch) const = 0;
  // Packed keys and values are divided by their channels' scales. These make up for that.
  virtual void scale_query(int head, float* query) const = 0;
  virtual void scale_result(int head, float* result) const = 0;

 protected:
  KeySource(const Kernels& kernels, CachePtr cache);
  const CacheKernels& kernels_for(CacheType type) const {
    return kernels_->cache[static_cast<int>(type)];
  }
  CachedRows cached(const PageRows& rows, int column, int width) const;

  const Kernels* kernels_;
  CachePtr cache_;
  int heads_ = 0;
  int key_width_ = 0;
  int value_width_ = 0;
};

// Keys that lead the cached rows, and values from `value_column`. In absorbed latent attention
// that is 0: the latent is both the start of the key and the value. An indexer's have no values.
class CachedKeys : public KeySource {
 public:
  CachedKeys(const Kernels& kernels, CachePtr cache, int key_width, int value_column,
             int value_width);

  int query_tile() const override;
  PackTime pack_time() const override;
  size_t scratch_bytes() const override { return kPageTokens * cache_->row_bytes(); }
  PackedPage pack(const PageRows& rows, float* keys, float* values, uint8_t* scratch,
                  Prefetch& prefetch) const override;
  void scale_query(int head, float* query) const override;
  void scale_result(int head, float* result) const override;

  // As `pack`. `values` may be null. The rows of a kFixed cache must be the first of a page.
  PackedPage gather(const GatheredRows& rows, int queries, float* keys, float* values,
                    uint8_t* scratch) const;

 private:
  PackedPage pack_rows(const uint8_t* first, int count, float* keys, float* values,
                       Prefetch& prefetch) const;

  int value_column_;
};

}  // namespace runtime
