#include "ops/cache/cache.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/error.h"

namespace runtime {

size_t Cache::bytes_for(CacheType type, int columns) {
  const size_t count = columns;
  if (type == CacheType::kFixed) return count * sizeof(int16_t) + 2 * sizeof(float);
  if (type == CacheType::kI16) return count * sizeof(int16_t) + kI16Codes;
  if (type == CacheType::kQ8) return count / kBlockColumns * (kBlockColumns + sizeof(uint16_t));
  return count * (type == CacheType::kF32 ? sizeof(float) : sizeof(uint16_t));
}

Cache::Cache(std::shared_ptr<Arena> arena, CacheType type, int pages, int heads, int width,
             int pool, int period)
    : arena_(std::move(arena)),
      type_(type),
      pages_(pages),
      heads_(heads),
      width_(width),
      pool_(pool),
      period_(period),
      row_bytes_(static_cast<ptrdiff_t>(bytes_for(type, width))) {
  require(arena_ != nullptr, "a cache needs an arena");
  require(pool >= 0, "a pool is out of range");
  require(pages > 0 && pages <= (1 << 24) && heads > 0 && heads <= (1 << 12) && width > 0 &&
              width <= (1 << 14) && width % kBlockColumns == 0,
          "the cache's shape is out of range");
  require(period == 1 || (period > 1 && period <= (1 << 12) && type != CacheType::kFixed),
          "the cache's period is out of range");
  page_rows_ = ceil_div(kPageTokens, period);
  data_ = arena_->allocate(page_bytes() * pages);
  scales_ = ChannelScales(heads, width);
}

void Cache::check_pages(const Step& step) const {
  require(step.highest_page(pool_) < pages_, "a page is out of range");
}

void Cache::copy_page(int source, int target) {
  require(source >= 0 && source < pages_ && target >= 0 && target < pages_,
          "a page is out of range");
  std::memmove(rows(target, 0), rows(source, 0), page_bytes());
}

CacheWrite::CacheWrite(std::vector<HeadPart> parts, CachePtr cache)
    : cache_(std::move(cache)), reader_(std::move(parts), cache_ ? cache_->heads() : 0) {
  require(reader_.width() == cache_->width(), "the cached parts do not fill a cache row");
  const int value_width = reader_.width() - reader_.first_part_width();
  require(cache_->type() != CacheType::kFixed || value_width % kValueStrip == 0,
          "fixed-point pages need values in whole strips");
}

void CacheWrite::prepare(const Step& step, int /*workers*/) {
  reader_.check_rows(step);
  cache_->check_pages(step);
  tasks_per_head_ = ceil_div(step.rows(), kPageTokens);
}

void CacheWrite::run(const Step& step, int /*stage*/, int task, uint8_t* scratch) {
  const int head = task / tasks_per_head_;
  const int first = task % tasks_per_head_ * kPageTokens;
  auto* values = reinterpret_cast<float*>(scratch);
  for (int row = first; row < std::min(first + kPageTokens, step.rows()); ++row) {
    if ((step.position(row) + 1) % cache_->period() != 0) continue;
    const int token = step.position(row) % kPageTokens;
    uint8_t* page = cache_->rows(step.page(row, cache_->pool()), head);
    reader_.read(row, head, values);
    reader_.kernels().scale_each(values, cache_->scales().inverse_of(head), reader_.width());
    if (cache_->type() == CacheType::kFixed) {
      write_fixed(values, token, page);
    } else {
      const CacheKernels& kernels = reader_.kernels().cache[static_cast<int>(cache_->type())];
      kernels.write(values, reader_.width(), page + token / cache_->period() * cache_->row_bytes());
    }
  }
}

void CacheWrite::write_fixed(float* row, int token, uint8_t* page) const {
  const int key_width = reader_.first_part_width();
  const int value_width = reader_.width() - key_width;
  float* value = row + key_width;
  reader_.kernels().to_fixed_point_row(row, key_width, 1);

  // The key's pairs and scale, then the value's scale, each go to a line of 64 words.
  constexpr ptrdiff_t kLine = kPageTokens * sizeof(float);
  uint8_t* line = page;
  for (int word = 0; word <= key_width / 2; ++word, line += kLine) {
    std::memcpy(line + token * sizeof(float), row + word, sizeof(float));
  }
  if (value_width == 0) return;
  reader_.kernels().to_fixed_point_row(value, value_width, 1);
  std::memcpy(line + token * sizeof(float), value + value_width / 2, sizeof(float));

  const auto* codes = reinterpret_cast<const uint8_t*>(value);
  uint8_t* strip = line + kLine * (1 + token / 2) + token % 2 * sizeof(int16_t);
  for (int first = 0; first < value_width; first += kValueStrip, strip += kLine * kPageTokens / 2) {
    for (int column = 0; column < kValueStrip; ++column, codes += sizeof(int16_t)) {
      std::memcpy(strip + column * sizeof(float), codes, sizeof(int16_t));
    }
  }
}

Cost CacheWrite::cost(const Step& step, int /*stage*/, int task) const {
  const int rows = std::min(kPageTokens, step.rows() - task % tasks_per_head_ * kPageTokens);
  return Cost::of_floats(2.0 * rows * reader_.width() / cache_->period());
}

}  // namespace runtime
