#include "ops/cache/key_source.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"

namespace runtime {
// As fitted to timings on Zen 3. The fewest queries pack nothing, and more pack only the values.
double PackTime::in_place(int queries) const {
  return std::min(0.5 + (0.145 + slowing) * queries, 1.55 + slowing * queries);
}

bool PackTime::skips_for(int queries) const {
  constexpr int kMaxQueries = 16;  // that share one packing of the values
  return slowing > 0 && queries <= kMaxQueries && in_place(queries) < whole;
}

Prefetch GatheredRows::memory() {
  Prefetch* run = runs_.data();
  *run = {rows_[0], rows_[0]};
  for (int i = 0; i < count_; ++i) {
    if (rows_[i] != run->end) {
      run->later = run + 1;
      *++run = {rows_[i], rows_[i]};
    }
    run->end += row_bytes_;
  }
  for (Prefetch* each = runs_.data(); each <= run; ++each)
    each->next -= reinterpret_cast<uintptr_t>(each->next) % 64;
  return runs_[0];
}

KeySource::KeySource(const Kernels& kernels, CachePtr cache)
    : kernels_(&kernels), cache_(std::move(cache)) {
  require(cache_ != nullptr, "attention needs a cache");
}

Prefetch KeySource::memory_of(int page, int head) const {
  const uint8_t* rows = cache_->rows(page, head % cache_->heads());
  return {rows, rows + kPageTokens * cache_->row_bytes()};
}

Cost KeySource::pack_cost(int keys, int queries) const {
  return {.memory_bytes = static_cast<double>(keys * cache_->row_bytes()),
          .int16_macs = keys * pack_time().for_tile(queries) * (key_width_ + value_width_)};
}

// A score's softmax takes about as long as 16 multiply-adds in floats.
Cost KeySource::attend_cost(int keys, int queries) const {
  const double scores = 1.0 * round_up(keys, 16) * queries;
  return {.int16_macs = scores * (key_width_ + value_width_), .float_macs = 16 * scores};
}

CachedRows KeySource::cached(const PageRows& rows, int column, int width) const {
  const uint8_t* first = cache_->rows(rows.page, rows.head % cache_->heads());
  return {first, cache_->row_bytes(), rows.count, width, column};
}

CachedKeys::CachedKeys(const Kernels& kernels, CachePtr cache, int key_width, int value_column,
                       int value_width)
    : KeySource(kernels, std::move(cache)), value_column_(value_column) {
  require(key_width > 0 && key_width <= cache_->width() && value_width >= 0 && value_column >= 0 &&
              value_column % kBlockColumns == 0 && value_width <= cache_->width() - value_column,
          "the keys or values lie outside a cache row");
  heads_ = cache_->heads();
  key_width_ = padded(key_width);
  value_width_ = value_width;
  require(cache_->type() != CacheType::kFixed ||
              (value_column == key_width_ && value_width % kValueStrip == 0),
          "fixed-point pages hold keys and then whole strips of values");
}

int CachedKeys::query_tile() const {
  // Enough to hide the packing, and few enough that the latest sums stay in the caches.
  constexpr int kFloats = 160 << 10;
  return std::clamp(kFloats / (key_width_ + value_width_), 64, 256);
}

PackTime CachedKeys::pack_time() const {
  if (cache_->type() == CacheType::kFixed) return {0};
  if (cache_->type() != CacheType::kI16) return {13};
  // Each score is then added up across lanes, which weighs more with narrow keys.
  const bool has_strips = value_width_ > 0 && value_width_ % kValueStrip == 0;
  return {4, has_strips ? 0.03 + 26.0 / key_width_ : 0};
}

PackedPage CachedKeys::pack(const PageRows& rows, float* keys, float* values, uint8_t* scratch,
                            Prefetch& prefetch) const {
  const uint8_t* first = cache_->rows(rows.page, rows.head);
  if (cache_->type() != CacheType::kI16)
    return pack_rows(first, rows.count, keys, values, prefetch);
  GatheredRows page;
  page.find(*cache_, &rows.page, rows.head, rows.count, [](int i) { return i; });
  return gather(page, rows.queries, keys, values, scratch);
}

PackedPage CachedKeys::gather(const GatheredRows& rows, int queries, float* keys, float* values,
                              uint8_t* scratch) const {
  if (pack_time().skips_for(queries)) {
    auto* addresses = reinterpret_cast<const uint8_t**>(scratch);
    std::copy_n(rows.rows(), kPageTokens, addresses);
    float* key_scales = keys + ptrdiff_t{kPageTokens} * (key_width_ / 2);
    for (int i = 0; i < rows.count(); ++i)
      key_scales[i] = values[i] = load_unaligned<float>(addresses[i]);
    return {keys, values, addresses, value_column_};
  }
  if (cache_->type() == CacheType::kI16) {
    kernels_->gather_keys(rows.rows(), rows.count(), key_width_, keys);
    if (values != nullptr)
      kernels_->gather_values(rows.rows(), rows.count(), value_column_, padded(value_width_),
                              values);
    return {keys, values};
  }
  const uint8_t* first = rows.rows()[0];
  if (cache_->type() != CacheType::kFixed) {
    for (int i = 0; i < rows.count(); ++i)
      std::copy_n(rows.rows()[i], cache_->row_bytes(), scratch + i * cache_->row_bytes());
    first = scratch;
  }
  Prefetch nothing{};
  return pack_rows(first, rows.count(), keys, values, nothing);
}

PackedPage CachedKeys::pack_rows(const uint8_t* first, int count, float* keys, float* values,
                                 Prefetch& prefetch) const {
  if (cache_->type() == CacheType::kFixed) {
    const auto* page = reinterpret_cast<const float*>(first);
    return {page, page + ptrdiff_t{kPageTokens} * (key_width_ / 2 + 1)};
  }
  const CacheKernels& kernels = kernels_for(cache_->type());
  const ptrdiff_t stride = cache_->row_bytes();
  kernels.pack_keys({first, stride, count, key_width_}, keys, prefetch);
  if (values != nullptr)
    kernels.pack_values({first, stride, count, padded(value_width_), value_column_}, values,
                        prefetch);
  kernels_->to_fixed_point_keys(keys, key_width_);
  return {keys, values};
}

void CachedKeys::scale_query(int head, float* query) const {
  kernels_->scale_each(query, cache_->scales().of(head), key_width_);
}

void CachedKeys::scale_result(int head, float* result) const {
  kernels_->scale_each(result, cache_->scales().of(head) + value_column_, value_width_);
}

}  // namespace runtime
