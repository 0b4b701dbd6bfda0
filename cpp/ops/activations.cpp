#include "ops/activations.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace runtime {

size_t encoded_bytes(Encoding encoding, int columns) {
  const size_t count = columns;
  switch (encoding) {
    case Encoding::kF32:
      return count * sizeof(float);
    case Encoding::kBf16:
      return count * sizeof(uint16_t);
    case Encoding::kQ8:
      return count / kBlockColumns * sizeof(Q8Block);
    case Encoding::kQ8Row:
      break;
  }
  return kQ8RowCodes + count;
}

// An odd number of cache lines, so that a column's values do not all share one cache set.
static size_t row_stride(Encoding encoding, int width) {
  return round_up(encoded_bytes(encoding, padded(width)), size_t{64}) | 64;
}

Activations::Activations(const Kernels& kernels, std::shared_ptr<Arena> arena, int capacity,
                         int width, RowSet row_set, const std::vector<Encoding>& encodings)
    : kernels_(&kernels),
      arena_(std::move(arena)),
      capacity_(capacity),
      width_(width),
      row_set_(row_set) {
  require(arena_ != nullptr, "activations need an arena");
  require(capacity > 0 && capacity <= (1 << 22) && width > 0 && width <= (1 << 22),
          "the activations' shape is out of range");
  for (const Encoding encoding : encodings) {
    const size_t stride = row_stride(encoding, width);
    uint8_t* data = arena_->allocate(stride * capacity);
    std::vector<uint8_t*>& rows = rows_.at(static_cast<int>(encoding));
    rows.resize(capacity);
    for (int row = 0; row < capacity; ++row) rows[row] = data + row * stride;
    if (encoding == Encoding::kF32) float_stride_ = static_cast<ptrdiff_t>(stride / sizeof(float));
  }
  require(has(Encoding::kF32) || !has(Encoding::kQ8Row), "whole-row codes are made from floats");
}

std::span<uint8_t> Activations::bytes(Encoding encoding, int first, int count) const {
  return {rows_[static_cast<int>(encoding)][first], count * row_stride(encoding, width_)};
}

bool Activations::takes_pieces_of(int columns) const {
  return columns % kBlockColumns == 0 || !(has(Encoding::kQ8) || has(Encoding::kBf16));
}

int Activations::rows_in(const Step& step) const {
  const size_t count = row_set_ == RowSet::kTokens ? step.tokens().size() : step.outputs().size();
  require(std::cmp_less_equal(count, capacity_), "the batch has more rows than the chunk size");
  return static_cast<int>(count);
}

void Activations::store(int row, int column, const float* values, int count) const {
  if (has(Encoding::kF32)) {
    std::copy_n(values, count, floats(row) + column);
    if (column + count == width_)
      std::fill(floats(row) + width_, floats(row) + padded(width_), 0.0F);
  }
  for (const Encoding encoding : {Encoding::kBf16, Encoding::kQ8}) {
    if (!has(encoding)) continue;
    const auto encode = kernels_->encode[static_cast<int>(encoding)];
    uint8_t* target = rows_[static_cast<int>(encoding)][row];
    const int whole = count / kBlockColumns * kBlockColumns;
    encode(values, whole, target + encoded_bytes(encoding, column));
    if (whole == count) continue;
    std::array<float, kBlockColumns> last{};
    std::copy(values + whole, values + count, last.begin());
    encode(last.data(), kBlockColumns, target + encoded_bytes(encoding, column + whole));
  }
}

void Activations::finish_row(int row) const {
  constexpr int kIndex = static_cast<int>(Encoding::kQ8Row);
  if (has(Encoding::kQ8Row))
    kernels_->encode[kIndex](floats(row), padded(width_), rows_[kIndex][row]);
}

bool Activations::is_like(const Activations& other) const {
  const auto capacity_in = [](const auto& rows) { return rows.size(); };
  return width_ == other.width_ && row_set_ == other.row_set_ &&
         std::ranges::equal(rows_, other.rows_, {}, capacity_in, capacity_in);
}

void Activations::copy_row(const Activations& source, int row) const {
  for (int index = 0; index < kEncodingCount; ++index) {
    if (rows_[index].empty()) continue;
    const size_t bytes = encoded_bytes(static_cast<Encoding>(index), padded(width_));
    std::copy_n(source.rows_[index][row], bytes, rows_[index][row]);
  }
}

Cost Activations::store_cost(double count) const {
  Cost total;
  for (int index = 0; index < kEncodingCount; ++index) {
    if (rows_[index].empty()) continue;
    const size_t bytes = encoded_bytes(static_cast<Encoding>(index), padded(width_));
    total += {.row_bytes = count * static_cast<double>(bytes) / width_, .float_macs = 4 * count};
  }
  return total;
}

Cost Activations::read_cost(double count, const Activations& reader) const {
  Cost cost = Cost::of_floats(count);
  if (arena_ != reader.arena_) std::swap(cost.row_bytes, cost.remote_bytes);
  return cost;
}

const Kernels& kernels_of(const ActivationsPtr& value) {
  require(value != nullptr, "an op's input or output is missing");
  return value->kernels();
}

void require_rows(const ActivationsPtr& value, int width, Encoding encoding) {
  kernels_of(value);
  require(value->width() == width, "an op's input or output has the wrong width");
  require(value->has(encoding), "an op's input or output lacks the encoding it needs");
}

}  // namespace runtime
