#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/kernels.h"
#include "ops/activations.h"
#include "quant/matrix.h"

namespace runtime {

using MatrixPtr = std::shared_ptr<Matrix>;

// Some panels of one matrix in a stack.
struct PanelRange {
  int matrix;
  int first;
  int count;
};

// Input rows in a projection's encoding.
struct InputRows {
  const uint8_t* const* rows;
  int count;
};

// A stack of packed matrices with its kernel, and a bias if the stack is one matrix.
class Projection {
 public:
  Projection(const Kernels& kernels, MatrixPtr weight, std::vector<float> bias = {});

  const Matrix& weight() const { return *weight_; }
  Encoding encoding() const { return kernel_->input; }
  void require_input(const ActivationsPtr& input) const {
    require_rows(input, weight_->columns(), encoding());
  }
  const uint8_t* start_of(const PanelRange& range) const {
    return weight_->panel(range.matrix, range.first);
  }

  // `out` takes whole panels. `upcoming` is fetched meanwhile; by default, the panels that follow.
  void apply(const PanelRange& range, const InputRows& input, float* out, ptrdiff_t stride,
             uint8_t* scratch, const uint8_t* upcoming = nullptr) const;

 private:
  const Kernels* kernels_;
  const FormKernels* kernel_;
  MatrixPtr weight_;
  std::vector<float> bias_;
};

// Cuts a product into tasks of some rows by some panels.
class Tiling {
 public:
  static constexpr int kMostRows = 512;
  static constexpr int kMostPanels = 8;
  static constexpr int kMostColumns = kMostPanels * kPanelRows;

  Tiling() = default;
  // Tiles are a multiple of `granule` panels wide. There are at least `wanted`, where that is
  // cheap.
  Tiling(const Matrix& weight, int rows, int granule, int wanted);

  int column_tiles() const { return ceil_div(panels_, tile_panels_); }
  int tasks() const { return column_tiles() * ceil_div(rows_, tile_rows_); }
  int first_row(int task) const { return task / column_tiles() * tile_rows_; }
  int row_count(int task) const { return lesser(tile_rows_, rows_ - first_row(task)); }
  PanelRange panels(int task, int matrix = 0) const {
    const int first = task % column_tiles() * tile_panels_;
    return {matrix, first, lesser(tile_panels_, panels_ - first)};
  }

 private:
  int panels_ = 1;
  int rows_ = 0;
  int tile_panels_ = 1;
  int tile_rows_ = 1;
};

// Enough tasks for stealing to even out the workers' ends.
inline constexpr int kTasksPerWorker = 8;

}  // namespace runtime
