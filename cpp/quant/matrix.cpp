#include "quant/matrix.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <span>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"

namespace runtime {
namespace {

PanelLayout layout_of(const Format& format, const MatrixShape& shape, const Codebook* codebook) {
  require(shape.count > 0 && shape.rows > 0 && shape.columns > 0, "a matrix cannot be empty");
  require(shape.count <= (1 << 14) && shape.rows <= (1 << 24) && shape.columns <= (1 << 20),
          "a matrix is too large");
  require(shape.skipped_columns >= 0 && shape.skipped_columns < format.source_columns &&
              shape.skipped_columns % kBlockColumns == 0,
          "a slice must start at a multiple of 32 columns within its first block");
  require(format.source_columns == 1 || shape.columns % kBlockColumns == 0,
          "quantized rows must be a multiple of 32 long");
  const int blocks = ceil_div(shape.columns, kBlockColumns);
  const int skipped = shape.skipped_columns / kBlockColumns;
  const size_t superblocks = ceil_div(skipped + blocks, format.superblock);
  return {format.row_scale_bytes + superblocks * format.header_bytes +
              static_cast<size_t>(blocks) * format.block_bytes,
          blocks, skipped, format.bf16_scales, codebook};
}

}  // namespace

size_t Matrix::bytes_for(const Format& format, const MatrixShape& shape) {
  const size_t panel_bytes = layout_of(format, shape, nullptr).panel_bytes;
  return panel_bytes * shape.count * ceil_div(shape.rows, kPanelRows);
}

Matrix::Matrix(const Format& format, const MatrixShape& shape, std::shared_ptr<uint8_t> memory,
               std::shared_ptr<const Codebook> codebook)
    : format_(&format),
      shape_(shape),
      layout_(layout_of(format, shape, codebook.get())),
      panels_(ceil_div(shape.rows, kPanelRows)),
      stride_(panels_ * layout_.panel_bytes),
      memory_(std::move(memory)),
      codebook_(std::move(codebook)) {
  require(!format.needs_codebook || codebook_, "this tensor type needs a codebook");
}

size_t Matrix::source_row_bytes() const {
  const size_t blocks = ceil_div(shape_.skipped_columns + shape_.columns, format_->source_columns);
  return format_->source_lead_bytes + blocks * format_->source_bytes;
}

bool Matrix::halve() {
  const bool is_read_otherwise = onednn_ || is_lent() || slot_count_ > 0;
  if (format_->form != forms::index_of(forms::kF32) || layout_.is_halved || is_read_otherwise)
    return false;
  using Plane = std::array<uint32_t, kPanelRows>;
  const std::span planes(reinterpret_cast<Plane*>(memory_.get()),
                         count() * stride_ / sizeof(Plane));
  const auto fits = [](const Plane& plane) {
    return (std::reduce(plane.begin(), plane.end(), 0U, std::bit_or()) & 0xffff) == 0;
  };
  if (!std::ranges::all_of(planes, fits)) return false;
  for (size_t pair = 0; pair < planes.size() / 2; ++pair) {
    Plane both;
    std::ranges::transform(planes[2 * pair], planes[2 * pair + 1], both.begin(),
                           [](uint32_t even, uint32_t odd) { return even >> 16 | odd; });
    planes[pair] = both;
  }
  layout_.is_halved = true;
  layout_.panel_bytes /= 2;
  stride_ /= 2;
  return true;
}

void Matrix::use_slots(int count, size_t stride) {
  slot_count_ = count;
  stride_ = stride;
  slots_.assign(shape_.count, 0);
}

void Matrix::move_to_slot(int matrix, int slot) {
  require(matrix >= 0 && matrix < shape_.count && slot >= 0 && slot < slot_count_,
          "no such matrix or slot");
  slots_[matrix] = slot;
}

void Matrix::pack_panel(int index, const StoredPanel& rows, PackUsual pack_usual,
                        uint8_t* target) const {
  if (pack_usual != nullptr && is_usual(index)) return pack_usual(rows, layout_, target);
  const int count = std::min(kPanelRows, shape_.rows - index * kPanelRows);
  if (count < kPanelRows || shape_.columns % kBlockColumns != 0)  // it has had other tenants
    std::fill_n(target, layout_.panel_bytes, 0);
  const uint8_t* blocks = rows.data + format_->source_lead_bytes + rows.gap;
  format_->pack({blocks, rows.data, rows.stride, count, shape_.columns}, layout_, target);
}

}  // namespace runtime
