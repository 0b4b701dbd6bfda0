#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "quant/format.h"

namespace runtime {

class OneDnnMatmul;

struct MatrixShape {
  int count;  // experts or heads; each is contiguous
  int rows;
  int columns;
  int skipped_columns;  // of the first source block, for a slice cut inside one
};

// A stack of packed matrices.
class Matrix {
 public:
  static size_t bytes_for(const Format& format, const MatrixShape& shape);

  // `memory` is zeroed and holds `bytes_for(format, shape)`.
  Matrix(const Format& format, const MatrixShape& shape, std::shared_ptr<uint8_t> memory,
         std::shared_ptr<const Codebook> codebook);

  const Format& format() const { return *format_; }
  const PanelLayout& layout() const { return layout_; }
  int count() const { return shape_.count; }
  int rows() const { return shape_.rows; }
  int columns() const { return shape_.columns; }
  int panels() const { return panels_; }
  size_t source_row_bytes() const;

  const uint8_t* panel(int matrix, int index) const {
    return memory_.get() + offset(matrix, index);
  }
  // Where a scale leads each row, `gap` bytes of other slices' blocks may follow it.
  void pack_panel(int matrix, int index, const uint8_t* first_row, ptrdiff_t stride,
                  ptrdiff_t gap = 0);

  // From now on `memory` is `count` slots, `stride` bytes apart, and each matrix is in one of them.
  void use_slots(int count, size_t stride);
  void move_to_slot(int matrix, int slot);

  // Ops built after it is set multiply through it. Null leaves them to our kernels.
  const std::shared_ptr<const OneDnnMatmul>& onednn() const { return onednn_; }
  void use_onednn(std::shared_ptr<const OneDnnMatmul> matmul) { onednn_ = std::move(matmul); }

 private:
  size_t offset(int matrix, int index) const {
    return (slots_.empty() ? matrix : slots_[matrix]) * stride_ + index * layout_.panel_bytes;
  }

  const Format* format_;
  MatrixShape shape_;
  PanelLayout layout_;
  int panels_;
  size_t stride_;
  int slot_count_ = 0;
  std::vector<int> slots_;  // of each matrix
  std::shared_ptr<uint8_t> memory_;
  std::shared_ptr<const Codebook> codebook_;
  std::shared_ptr<const OneDnnMatmul> onednn_;
};

}  // namespace runtime
