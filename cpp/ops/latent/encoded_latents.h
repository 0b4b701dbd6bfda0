#pragma once

#include <utility>
#include <vector>

#include "ops/activations.h"
#include "ops/cache/cache.h"
#include "ops/op.h"

namespace runtime {

// A step's copy of cached latents, as a matmul reads them. A row of `room` holds a page.
class EncodedLatents {
 public:
  static int room_width(int width, Encoding encoding);

  EncodedLatents(CachePtr cache, int width, Encoding encoding, ActivationsPtr room);

  bool holds(const Cache& cache, int width, Encoding encoding) const {
    return &cache == cache_.get() && width == width_ && encoding == encoding_;
  }
  uint8_t* row(int page, int token) const {
    return reinterpret_cast<uint8_t*>(room_->floats(page)) + token * row_bytes_;
  }
  Prefetch memory_of(int page) const { return {row(page, 0), row(page, kPageTokens)}; }

 private:
  friend class EncodeLatents;

  CachePtr cache_;
  int width_;  // with padding
  Encoding encoding_;
  ActivationsPtr room_;
  ptrdiff_t row_bytes_;
};

// Encodes all that some sequences see, once for all the heads that will expand it.
class EncodeLatents : public Op {
 public:
  EncodeLatents(EncodedLatents output, Lengths lengths)
      : output_(std::move(output)), lengths_(lengths) {}

  size_t scratch_bytes() const override { return sizeof(float) * output_.width_; }
  void prepare(const Step& step, int workers) override;
  int tasks(int /*stage*/) const override { return static_cast<int>(pages_.size()); }
  void run(const Step& step, int stage, int task, uint8_t* scratch) override;
  Cost cost(const Step& step, int stage, int task) const override;

 private:
  EncodedLatents output_;
  Lengths lengths_;
  std::vector<std::pair<int, int>> pages_;  // each with its tokens
};

}  // namespace runtime
