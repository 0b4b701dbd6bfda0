#include "ops/cache.h"

#include <cstring>
#include <utility>

#include "base/error.h"

namespace runtime {

size_t Cache::bytes_for(CacheType type, int columns) {
  const size_t count = columns;
  if (type == CacheType::kQ8) return count / kBlockColumns * (kBlockColumns + sizeof(uint16_t));
  return count * (type == CacheType::kF32 ? sizeof(float) : sizeof(uint16_t));
}

Cache::Cache(std::shared_ptr<Arena> arena, CacheType type, int pages, int heads, int width)
    : arena_(std::move(arena)),
      type_(type),
      pages_(pages),
      heads_(heads),
      width_(width),
      row_bytes_(static_cast<ptrdiff_t>(bytes_for(type, width))) {
  require(arena_ != nullptr, "a cache needs an arena");
  require(pages > 0 && pages <= (1 << 24) && heads > 0 && heads <= (1 << 12) && width > 0 &&
              width <= (1 << 14) && width % kBlockColumns == 0,
          "the cache's shape is out of range");
  data_ = arena_->allocate(row_bytes_ * kPageTokens * heads * pages);
}

void Cache::check_pages(const Step& step) const {
  require(step.highest_page() < pages_, "a page is out of range");
}

void Cache::copy_page(int source, int target) {
  require(source >= 0 && source < pages_ && target >= 0 && target < pages_,
          "a page is out of range");
  std::memmove(rows(target, 0), rows(source, 0), row_bytes_ * kPageTokens * heads_);
}

CacheWrite::CacheWrite(std::vector<HeadPart> parts, CachePtr cache)
    : cache_(std::move(cache)), reader_(std::move(parts), cache_ ? cache_->heads() : 0) {
  require(reader_.width() == cache_->width(), "the cached parts do not fill a cache row");
}

int CacheWrite::checked_rows(const Step& step) const {
  reader_.check_rows(step);
  cache_->check_pages(step);
  return step.rows();
}

void CacheWrite::run_row(const Step& step, int row, float* scratch) {
  const auto write = reader_.kernels().cache[static_cast<int>(cache_->type())].write;
  const ptrdiff_t offset = step.position(row) % kPageTokens * cache_->row_bytes();
  for (int head = 0; head < cache_->heads(); ++head) {
    reader_.read(row, head, scratch);
    write(scratch, reader_.width(), cache_->rows(step.page(row), head) + offset);
  }
}

}  // namespace runtime
