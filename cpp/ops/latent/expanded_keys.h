#pragma once

#include "ops/cache/key_source.h"
#include "ops/latent/encoded_latents.h"
#include "ops/linear/projection.h"

namespace runtime {

// Each head's keys and values, projected from the cached latents a page at a time. A key is the
// projected part, then the cached rotated key.
class ExpandedKeys : public KeySource {
 public:
  ExpandedKeys(const Kernels& kernels, CachePtr cache, MatrixPtr latent_to_key,
               MatrixPtr latent_to_value, EncodedLatents for_keys, EncodedLatents for_values);

  Prefetch memory_of(int page, int /*head*/) const override { return for_keys_.memory_of(page); }
  int query_tile() const override { return 1024; }
  PackTime pack_time() const override;
  Cost pack_cost(int keys, int queries) const override;
  size_t scratch_bytes() const override;
  PackedPage pack(const PageRows& rows, float* keys, float* values, uint8_t* scratch,
                  Prefetch& prefetch) const override;
  void scale_query(int head, float* query) const override;
  void scale_result(int head, float* result) const override;

  // Of the two projections' outputs.
  ChannelScales& key_scales() { return key_scales_; }
  ChannelScales& value_scales() { return value_scales_; }

 private:
  int widest_projection() const;

  Projection to_key_;
  Projection to_value_;
  EncodedLatents for_keys_;
  EncodedLatents for_values_;
  int latent_width_;  // with padding
  ChannelScales key_scales_;
  ChannelScales value_scales_;
};

}  // namespace runtime
