#pragma once

#include "base/arithmetic.h"
#include "quant/matrix.h"

namespace runtime {

// Some panels of one matrix in a stack.
struct PanelRange {
  int matrix;
  int first;
  int count;
  // Set where the matrix is to be read from its file: scratch of Projection::room_bytes.
  uint8_t* room = nullptr;
};

// Cuts a product into tasks of some rows by some panels.
class Tiling {
 public:
  static constexpr int kStreamingRows = 8;  // up to here, reading the weights is the work
  static constexpr int kMaxRows = 512;
  static constexpr int kMaxPanels = 16;
  static constexpr int kMaxColumns = kMaxPanels * kPanelRows;

  // kColumns is for a caller that takes only the column tiles, each with all of its rows.
  enum class Cut : uint8_t { kBoth, kColumns };

  Tiling() = default;
  // Tiles are a multiple of `granule` panels wide, which is 1 or 2. `wanted` is kTasksPerWorker for
  // each worker that this product must keep busy. `on_tiles` says that the kernel uses AMX.
  Tiling(const Matrix& weight, int rows, int granule, int wanted, bool on_tiles = false,
         Cut cut = Cut::kBoth);

  int column_tiles() const { return ceil_div(panels_, tile_panels_); }
  int tasks() const { return column_tiles() * row_tiles(); }
  int first_row(int task) const { return row_edge(task / column_tiles()); }
  int row_count(int task) const { return row_edge(task / column_tiles() + 1) - first_row(task); }
  PanelRange panels(int task, int matrix = 0) const {
    const int first = task % column_tiles() * tile_panels_;
    return {matrix, first, lesser(tile_panels_, panels_ - first)};
  }

 private:
  int row_tiles() const { return ceil_div(rows_, tile_rows_); }
  // Evenly, so that no tile is short enough to take another kernel than its neighbours.
  int row_edge(int tile) const { return static_cast<int>(int64_t{rows_} * tile / row_tiles()); }
  void narrow_for_streaming(size_t panel_bytes, int granule, int wanted);
  void finish_soonest(int wanted, bool on_tiles, Cut cut);

  int panels_ = 1;
  int rows_ = 0;
  int tile_panels_ = 1;
  int tile_rows_ = 1;
};

// Enough tasks for stealing to even out the workers' ends.
inline constexpr int kTasksPerWorker = 8;

}  // namespace runtime
