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

struct StoredStack {
  std::shared_ptr<const void> owner;
  std::vector<const uint8_t*> starts;
  ptrdiff_t stride = 0;  // these two as in StoredPanel
  ptrdiff_t gap = 0;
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
  uint8_t* panel(int matrix, int index) { return memory_.get() + offset(matrix, index); }
  // Whether the kernels for usual types can read this panel's rows.
  bool is_usual(int index) const {
    return format_->is_usual && (index + 1) * kPanelRows <= shape_.rows && layout_.skipped == 0 &&
           layout_.blocks % format_->superblock == 0;
  }
  // `pack_usual` may be null.
  void pack_panel(int index, const StoredPanel& rows, PackUsual pack_usual, uint8_t* target) const;

  // Once it is loaded, and while nothing reads it: if every value is a float with a lower half of
  // zeros, keeps only the upper halves. Says whether it did.
  bool halve();

  // Says where each matrix's rows lie in a mapped file. Set once, before any is read from there.
  void lend(StoredStack stored) { stored_ = std::move(stored); }
  StoredPanel stored_panel(int matrix, int index) const {
    const ptrdiff_t bytes = kPanelRows * stored_.stride;
    const uint8_t* rows = stored_.starts[matrix] + index * bytes;
    return {rows, stored_.stride, rows + bytes, stored_.gap};
  }
  bool is_lent() const { return stored_.owner != nullptr; }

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
  StoredStack stored_;
  std::shared_ptr<uint8_t> memory_;
  std::shared_ptr<const Codebook> codebook_;
  std::shared_ptr<const OneDnnMatmul> onednn_;
};

}  // namespace runtime
