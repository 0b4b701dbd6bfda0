#pragma once

#include <memory>
#include <vector>

#include "ops/attention/rope.h"
#include "ops/cache/channel_scales.h"
#include "ops/op.h"
#include "threads/arena.h"

namespace runtime {

// One layer's pages: [page][head][token][row]. A row is a HeadReader's: a key and its value, or a
// latent and its rotated key. A kFixed page instead holds its keys and then its values as
// Kernels::attend reads them, which makes decoding with few queries for each key memory-bound.
//
// With a `period`, there is a row only for the last token of every so many, in that token's page.
class Cache {
 public:
  static size_t bytes_for(CacheType type, int columns);

  Cache(std::shared_ptr<Arena> arena, CacheType type, int pages, int heads, int width, int pool = 0,
        int period = 1);

  CacheType type() const { return type_; }
  int pages() const { return pages_; }
  int heads() const { return heads_; }
  int width() const { return width_; }
  int pool() const { return pool_; }  // whose page tables it follows
  int period() const { return period_; }
  ptrdiff_t row_bytes() const { return row_bytes_; }
  ptrdiff_t page_bytes() const { return row_bytes_ * page_rows_ * heads_; }
  // Rows are stored divided by these, so set them before any is written.
  ChannelScales& scales() { return scales_; }
  void check_pages(const Step& step) const;

  uint8_t* rows(int page, int head) const {
    return data_ + (ptrdiff_t{page} * heads_ + head) * page_rows_ * row_bytes_;
  }
  // A sequence's row of that number.
  uint8_t* row(const int32_t* table, int index, int head) const {
    const unsigned token = (index + 1) * period_ - 1;
    const unsigned place = token % kPageTokens;
    return rows(table[token / kPageTokens], head) +
           (period_ > 1 ? place / period_ : place) * row_bytes_;
  }
  void copy_page(int source, int target);

 private:
  std::shared_ptr<Arena> arena_;
  CacheType type_;
  int pages_;
  int heads_;
  int width_;
  int pool_;
  int period_;
  int page_rows_;
  ptrdiff_t row_bytes_;
  uint8_t* data_;
  ChannelScales scales_;
};

using CachePtr = std::shared_ptr<Cache>;

// Rotates the new tokens' keys and stores their rows.
class CacheWrite : public Op {
 public:
  CacheWrite(std::vector<HeadPart> parts, CachePtr cache);

  size_t scratch_bytes() const override { return sizeof(float) * reader_.width(); }
  void prepare(const Step& step, int workers) override;
  int tasks(int /*stage*/) const override { return tasks_per_head_ * cache_->heads(); }
  void run(const Step& step, int stage, int task, uint8_t* scratch) override;
  Cost cost(const Step& step, int stage, int task) const override;

 private:
  void write_fixed(float* row, int token, uint8_t* page) const;

  int tasks_per_head_ = 0;
  CachePtr cache_;
  HeadReader reader_;
};

}  // namespace runtime
