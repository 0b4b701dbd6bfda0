#include "ops/attention/rope.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"

namespace runtime {

RopeTable::RopeTable(std::vector<float> frequencies, Pairing pairing, float magnitude,
                     ActivationsPtr output, int lag)
    : frequencies_(std::move(frequencies)),
      pairing_(pairing),
      magnitude_(magnitude),
      output_(std::move(output)),
      lag_(lag) {
  require(lag >= 0, "a lag is out of range");
  require_rows(output_, 4 * static_cast<int>(frequencies_.size()));
  require(output_->row_set() == RowSet::kTokens, "every token has a position");
}

void RopeTable::run_row(const Step& step, int row, float* /*scratch*/) {
  const size_t pairs = frequencies_.size();
  float* cosines = output_->floats(row);
  float* sines = cosines + 2 * pairs;
  for (size_t pair = 0; pair < pairs; ++pair) {
    const float angle = static_cast<float>(step.position(row) - lag_) * frequencies_[pair];
    const size_t first = pairing_ == Pairing::kAdjacent ? 2 * pair : pair;
    const size_t second = pairing_ == Pairing::kAdjacent ? first + 1 : first + pairs;
    cosines[first] = cosines[second] = std::cos(angle) * magnitude_;
    sines[second] = std::sin(angle) * magnitude_;
    sines[first] = -sines[second];
  }
}

void check_rope(const ActivationsPtr& cos_sin, int first, int width) {
  require(!cos_sin || (cos_sin->has(Encoding::kF32) && cos_sin->width() % 4 == 0 && first >= 0 &&
                       cos_sin->width() / 2 <= width - first),
          "RoPE does not fit its head");
}

HeadReader::HeadReader(std::vector<HeadPart> parts, int heads) : parts_(std::move(parts)) {
  require(!parts_.empty() && parts_.size() <= 4 && heads > 0, "a head needs one to four parts");
  for (const HeadPart& part : parts_) {
    require(part.source && part.source->has(Encoding::kF32), "a head's part needs floats");
    require(
        part.offset >= 0 && part.stride >= 0 && part.width > 0 &&
            int64_t{part.stride} * (heads - 1) + part.offset + part.width <= part.source->width(),
        "a head's part lies outside its row");
    check_rope(part.cos_sin, part.turned_from, part.width);
    width_ += padded(part.width);
  }
}

void HeadReader::check_rows(const Step& step) const {
  for (const HeadPart& part : parts_) {
    require(part.source->rows_in(step) == step.rows() &&
                (!part.cos_sin || part.cos_sin->rows_in(step) == step.rows()),
            "attention needs every token's row");
  }
}

void HeadReader::read(int row, int head, float* out) const {
  // Callers go down the rows, which lie too far apart for the hardware to fetch ahead.
  constexpr int kRowsAhead = 6;
  constexpr int kLineFloats = 16;
  for (const HeadPart& part : parts_) {
    const ptrdiff_t column = part.offset + ptrdiff_t{head} * part.stride;
    const float* later = part.source->floats(lesser(row + kRowsAhead, part.source->capacity() - 1));
    for (int i = 0; i < part.width; i += kLineFloats) __builtin_prefetch(later + column + i);
    std::copy_n(part.source->floats(row) + column, part.width, out);
    std::fill(out + part.width, out + padded(part.width), 0.0F);
    if (part.cos_sin) {
      kernels().rotate(out + part.turned_from, part.cos_sin->floats(row), part.cos_sin->width() / 2,
                       part.pairing);
    }
    out += padded(part.width);
  }
}

}  // namespace runtime
