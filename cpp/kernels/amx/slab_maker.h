// Converts weights for the tiles a block at a time, so that it can be done between their products.
#pragma once

#include "kernels/isa/amx.h"

namespace runtime::avx512 {

using TileData = I32[kTileRows];

// How a form's panels are read.
struct WeightSource {
  const PanelLayout* layout;
  Unpack unpack;
  float reach;
};

// Fetches into the second-level cache, evenly over a number of steps. The bytes are cut into
// streams: the hardware runs ahead in each, and so has more lines on their way.
class Fetcher {
 public:
  Fetcher() = default;
  Fetcher(const uint8_t* first, const uint8_t* second, ptrdiff_t bytes, ptrdiff_t steps)
      : next_(first), due_(first), apart_(second - first), step_bytes_(ceil_div(bytes, steps)) {}

  RUNTIME_INLINE void step() {
#pragma GCC unroll 1
    for (due_ += step_bytes_; next_ < due_; next_ += kCacheLine) {
      __builtin_prefetch(next_, 0, 2);
      __builtin_prefetch(next_ + apart_, 0, 2);
    }
  }

 private:
  const uint8_t* next_ = nullptr;
  const uint8_t* due_ = nullptr;
  ptrdiff_t apart_ = 0;
  ptrdiff_t step_bytes_ = 0;
};

// A slab is one or two panels by a run of blocks. A `Converter` opens a panel's run, and then
// converts each of its blocks in turn. Each block is a step of both fetchers.
template <class Converter>
class SlabMaker {
 public:
  using Weights = typename Converter::Weights;

  Fetcher weights_ahead;
  Fetcher rows_ahead;

  explicit SlabMaker(const WeightSource& source) : source_(source) {}

  void begin(const uint8_t* packed, int panels, int from, int blocks, Weights* slab) {
    packed_ = packed;
    target_ = slab - 1;
    from_ = from;
    block_ = blocks_ = blocks;
    left_ = total_ = panels * blocks;
  }

  // The slab is whole after so many steps.
  void pace(ptrdiff_t steps) {
    steps_ = steps;
    credit_ = steps - 1;
  }

  RUNTIME_INLINE void step() {
#pragma GCC unroll 1
    for (credit_ += total_; credit_ >= steps_; credit_ -= steps_) convert_block();
  }

  [[gnu::noinline]] void finish() {
    while (left_ > 0) convert_block();
    total_ = 0;
  }

 private:
  RUNTIME_INLINE void convert_block() {
    if (block_ == blocks_) {
      converter_.open(source_, packed_, from_, static_cast<int>(blocks_), *++target_);
      packed_ += source_.layout->panel_bytes;
      block_ = 0;
    }
    weights_ahead.step();
    rows_ahead.step();
    converter_.convert(block_++, *target_);
    --left_;
  }

  WeightSource source_;
  const uint8_t* packed_ = nullptr;
  Weights* target_ = nullptr;
  int from_ = 0;
  ptrdiff_t block_ = 0;
  ptrdiff_t blocks_ = 0;
  ptrdiff_t total_ = 0;
  ptrdiff_t left_ = 0;
  ptrdiff_t steps_ = 1;
  ptrdiff_t credit_ = 0;
  Converter converter_;
};

}  // namespace runtime::avx512
