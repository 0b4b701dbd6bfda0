#include "ops/latent/expanded_keys.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"

namespace runtime {

ExpandedKeys::ExpandedKeys(const Kernels& kernels, CachePtr cache, MatrixPtr latent_to_key,
                           MatrixPtr latent_to_value, EncodedLatents for_keys,
                           EncodedLatents for_values)
    : KeySource(kernels, std::move(cache)),
      to_key_(kernels, std::move(latent_to_key)),
      to_value_(kernels, std::move(latent_to_value)),
      for_keys_(std::move(for_keys)),
      for_values_(std::move(for_values)),
      latent_width_(padded(to_key_.weight().columns())) {
  heads_ = to_key_.weight().count();
  require(to_value_.weight().count() == heads_ &&
              to_value_.weight().columns() == to_key_.weight().columns(),
          "the key and value projections differ in shape");
  require(cache_->type() != CacheType::kFixed && cache_->heads() == 1 &&
              latent_width_ <= cache_->width(),
          "the cache does not hold these latents");
  require(for_keys_.holds(*cache_, latent_width_, to_key_.encoding()) &&
              for_values_.holds(*cache_, latent_width_, to_value_.encoding()),
          "the latents are not encoded for these projections");
  key_width_ = padded(to_key_.weight().rows()) + cache_->width() - latent_width_;
  value_width_ = to_value_.weight().rows();
  key_scales_ = ChannelScales(heads_, to_key_.weight().rows());
  value_scales_ = ChannelScales(heads_, value_width_);
}

// A projection's multiply-add is taken to be as fast as attention's.
PackTime ExpandedKeys::pack_time() const {
  return {1.0 * latent_width_ * (to_key_.weight().rows() + value_width_) /
          (key_width_ + value_width_)};
}

// All but one of the heads find the latents in a cache.
Cost ExpandedKeys::pack_cost(int keys, int /*queries*/) const {
  Cost total = to_key_.cost(to_key_.weight().panels(), keys) +
               to_value_.cost(to_value_.weight().panels(), keys);
  const auto bytes = static_cast<double>(keys * cache_->row_bytes());
  total.memory_bytes += bytes / heads_;
  total.shared_bytes = bytes;
  total.float_macs += 4.0 * keys * (key_width_ + value_width_);
  return total;
}

int ExpandedKeys::widest_projection() const {
  return padded(std::max(to_key_.weight().rows(), value_width_));
}

// The matmul's own scratch, and a page of projections.
size_t ExpandedKeys::scratch_bytes() const {
  return kMatmulScratchBytes + sizeof(float) * kPageTokens * widest_projection();
}

PackedPage ExpandedKeys::pack(const PageRows& rows, float* keys, float* values, uint8_t* scratch,
                              Prefetch& prefetch) const {
  auto* projected = reinterpret_cast<float*>(scratch + kMatmulScratchBytes);
  const auto project = [&](const Projection& projection, const EncodedLatents& latents,
                           const ChannelScales& scales, const Projection& next) {
    std::array<const uint8_t*, kPageTokens> inputs{};
    for (int token = 0; token < kPageTokens; ++token)
      inputs[token] = latents.row(rows.page, token < rows.count ? token : 0);
    const int panels = projection.weight().panels();
    const int width = padded(projection.weight().rows());
    if (panels * kPanelRows < width) std::fill_n(projected, kPageTokens * width, 0.0F);
    // The number of rows, by which some kernels round, would depend on how the queries are cut.
    const int count = projection.rounds_by_rows() ? kPageTokens : rows.count;
    projection.apply({rows.head, 0, panels}, {inputs.data(), count}, projected, width, scratch,
                     next.start_of({rows.head, 0, 0}));
    for (ptrdiff_t token = 0; token < rows.count; ++token) {
      kernels_->scale_each(projected + token * width, scales.inverse_of(rows.head),
                           projection.weight().rows());
    }
    return CachedRows{reinterpret_cast<const uint8_t*>(projected), width * ptrdiff_t{sizeof(float)},
                      rows.count, width};
  };

  const CachedRows plain = project(to_key_, for_keys_, key_scales_, to_value_);
  kernels_for(CacheType::kF32).pack_keys(plain, keys, prefetch);
  kernels_for(cache_->type())
      .pack_keys(cached(rows, latent_width_, key_width_ - plain.width),
                 keys + ptrdiff_t{plain.width} * kPageTokens, prefetch);
  kernels_for(CacheType::kF32)
      .pack_values(project(to_value_, for_values_, value_scales_, to_key_), values, prefetch);
  kernels_->to_fixed_point_keys(keys, key_width_);
  return {keys, values};
}

void ExpandedKeys::scale_query(int head, float* query) const {
  const int projected = to_key_.weight().rows();
  kernels_->scale_each(query, key_scales_.of(head), projected);
  kernels_->scale_each(query + padded(projected), cache_->scales().of(0) + latent_width_,
                       cache_->width() - latent_width_);
}

void ExpandedKeys::scale_result(int head, float* result) const {
  kernels_->scale_each(result, value_scales_.of(head), value_width_);
}

}  // namespace runtime
