#include "loading/pack.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/half.h"
#include "kernels/dispatch.h"

namespace runtime {
namespace {

ptrdiff_t gap_in(const Matrix& matrix, size_t row_bytes) {
  const size_t least = matrix.source_row_bytes();
  require(!matrix.layout().is_halved, "a halved matrix takes no more rows");
  require(matrix.format().source_lead_bytes > 0 ? row_bytes >= least : row_bytes == least,
          "the loaded rows have the wrong length");
  return static_cast<ptrdiff_t>(row_bytes - least);
}

}  // namespace

std::shared_ptr<Matrix> allocate_matrix(const std::shared_ptr<Arena>& arena, const Format& format,
                                        const MatrixShape& shape,
                                        std::shared_ptr<const Codebook> codebook) {
  require(arena != nullptr, "a matrix needs an arena");
  const std::shared_ptr<uint8_t> memory(arena, arena->allocate(Matrix::bytes_for(format, shape)));
  return std::make_shared<Matrix>(format, shape, memory, std::move(codebook));
}

Slots::Slots(const std::shared_ptr<Arena>& arena, int count, size_t bytes)
    : count_(count), bytes_(bytes) {
  require(arena && count > 0 && bytes % 64 == 0 && bytes <= SIZE_MAX / count,
          "slots need an arena, and are whole cache lines");
  memory_ = {arena, arena->allocate(count * bytes)};
}

std::shared_ptr<Matrix> Slots::matrix(size_t offset, const Format& format, const MatrixShape& shape,
                                      std::shared_ptr<const Codebook> codebook) const {
  const size_t stack_bytes = Matrix::bytes_for(format, shape);
  require(offset % 64 == 0 && offset <= bytes_ && stack_bytes / shape.count <= bytes_ - offset,
          "a matrix does not fit its slot");
  auto stack = std::make_shared<Matrix>(format, shape,
                                        std::shared_ptr<uint8_t>(memory_, memory_.get() + offset),
                                        std::move(codebook));
  stack->use_slots(count_, bytes_);
  return stack;
}

void pack(Matrix& matrix, const Load& load) {
  require(load.first_matrix >= 0 && load.count >= 0 &&
              load.count <= matrix.count() - load.first_matrix && load.first_row >= 0 &&
              load.rows >= 0 && load.rows <= matrix.rows() - load.first_row,
          "the loaded rows lie outside their matrix");
  require(load.first_row % kPanelRows == 0 &&
              (load.rows % kPanelRows == 0 || load.first_row + load.rows == matrix.rows()),
          "rows are loaded in whole panels");
  const ptrdiff_t gap = gap_in(matrix, load.row_bytes);
  static const Kernels& kernels = select_kernels("");
  for (int index = 0; index < load.count; ++index) {
    for (int row = 0; row < load.rows; row += kPanelRows) {
      const uint8_t* rows = load.data + index * load.matrix_stride + row * load.row_stride;
      const int panel = (load.first_row + row) / kPanelRows;
      matrix.pack_panel(panel, {rows, load.row_stride, rows + kPanelRows * load.row_stride, gap},
                        kernels.forms[matrix.format().form].pack,
                        matrix.panel(load.first_matrix + index, panel));
    }
  }
}

void lend(Matrix& matrix, const std::shared_ptr<FileMapping>& file,
          std::span<const int64_t> offsets, uint32_t row_stride, size_t row_bytes) {
  require(file && std::cmp_equal(offsets.size(), matrix.count()) && !matrix.is_lent(),
          "a stack is lent once, with a place in a file for each matrix");
  StoredStack stored{file, {}, row_stride, gap_in(matrix, row_bytes)};
  for (const int64_t offset : offsets)
    stored.starts.push_back(
        file->bytes(offset, size_t{row_stride} * (matrix.rows() - 1) + row_bytes));
  matrix.lend(std::move(stored));
}

void decode(const Format& format, int columns, std::shared_ptr<const Codebook> codebook,
            std::span<const uint8_t> rows, size_t row_bytes, float* values) {
  const Matrix matrix(format, {1, kPanelRows, columns, 0}, nullptr, std::move(codebook));
  require(row_bytes == matrix.source_row_bytes(), "the rows have the wrong length");
  const auto dequantize = select_kernels("").forms[format.form].dequantize;
  std::vector<uint8_t> panel(matrix.layout().panel_bytes);
  for (size_t at = 0; at < rows.size(); at += kPanelRows * row_bytes) {
    const auto count =
        static_cast<int>(std::min<size_t>(kPanelRows, (rows.size() - at) / row_bytes));
    format.pack({&rows[at] + format.source_lead_bytes, &rows[at], static_cast<ptrdiff_t>(row_bytes),
                 count, columns},
                matrix.layout(), panel.data());
    for (int row = 0; row < count; ++row, values += round_up(columns, kBlockColumns))
      dequantize(matrix.layout(), panel.data(), row, values);
  }
}

void columns_as_q8_0(const float* matrix, int rows, int columns, uint8_t* target) {
  constexpr int kStrip = 16;
  constexpr ptrdiff_t kBlockBytes = 2 + kBlockColumns;
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  const ptrdiff_t blocks = rows / kBlockColumns;
  for (ptrdiff_t block = 0; block < blocks; ++block) {
    for (ptrdiff_t first = 0; first < columns; first += kStrip) {
      const ptrdiff_t width = std::min<ptrdiff_t>(kStrip, columns - first);
      float values[kBlockColumns][kStrip];
      int32_t largest[kStrip] = {};  // as integers, so that a NaN reaches the scale
      for (ptrdiff_t row = 0; row < kBlockColumns; ++row) {
        const float* source = matrix + (block * kBlockColumns + row) * columns + first;
        for (int i = 0; i < kStrip; ++i) values[row][i] = 0;
        std::copy_n(source, width, values[row]);
        for (int i = 0; i < kStrip; ++i)
          largest[i] = std::max(largest[i], std::bit_cast<int32_t>(values[row][i]) & INT32_MAX);
      }
      for (ptrdiff_t i = 0; i < width; ++i) {
        uint8_t* out = target + ((first + i) * blocks + block) * kBlockBytes;
        const float scale = std::bit_cast<float>(largest[i]) / 127;
        const float inverse = scale > 1e-30F ? 1 / scale : 0;
        store_unaligned(out, float_to_half(scale));
        for (int row = 0; row < kBlockColumns; ++row)
          out[2 + row] = std::bit_cast<uint32_t>(values[row][i] * inverse + kRounder);
      }
    }
  }
}

}  // namespace runtime
