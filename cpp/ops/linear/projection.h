#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/read_ahead.h"
#include "kernels/kernels.h"
#include "ops/activations.h"
#include "ops/linear/tiling.h"
#include "quant/matrix.h"

namespace runtime {

using MatrixPtr = std::shared_ptr<Matrix>;

// Input rows in a projection's encoding.
struct InputRows {
  const uint8_t* const* rows;
  int count;
  const uint8_t* converted = nullptr;  // these two as in Matmul
  Prefetch upcoming{};
};

// A stack of packed matrices with its kernel, and maybe a bias for each.
class Projection {
 public:
  Projection(const Kernels& kernels, MatrixPtr weight, std::vector<float> bias = {});

  const Matrix& weight() const { return *weight_; }
  Encoding encoding() const { return kernel_->input; }
  bool uses_tiles() const { return kernel_->uses_tiles; }
  bool rounds_by_rows() const { return uses_tiles() || kernel_->exact_matmul != nullptr; }
  void require_input(const ActivationsPtr& input) const {
    require_rows(input, weight_->columns(), encoding());
  }
  const uint8_t* start_of(const PanelRange& range) const {
    return range.room != nullptr ? weight_->stored_panel(range.matrix, range.first).data
                                 : weight_->panel(range.matrix, range.first);
  }
  ReadAhead::Run memory_of(const PanelRange& range) const {
    return {start_of(range), range.count * weight_->layout().panel_bytes};
  }
  size_t room_bytes() const;

  bool converts() const { return kernel_->convert != nullptr && !onednn_; }
  bool converts_like(const Projection& other) const {
    return converts() && other.converts() && kernel_->convert == other.kernel_->convert;
  }
  // For a projection that converts; see FormKernels::convert.
  size_t convert(const InputRows& input, uint8_t* target, size_t room) const {
    return kernel_->convert(input.rows, input.count, weight_->layout().blocks, target, room);
  }

  // `out` takes whole panels. `upcoming` is fetched meanwhile; by default, the panels that follow.
  void apply(const PanelRange& range, const InputRows& input, float* out, ptrdiff_t stride,
             uint8_t* scratch, const uint8_t* upcoming = nullptr) const;
  // Of `apply`, without what becomes of `out`.
  Cost cost(int panels, int rows) const;

 private:
  void multiply(const Matmul& job) const;
  void multiply_from_file(const PanelRange& range, Matmul job) const;

  const Kernels* kernels_;
  const FormKernels* kernel_;
  std::shared_ptr<const OneDnnMatmul> onednn_;
  MatrixPtr weight_;
  std::vector<float> bias_;
};

}  // namespace runtime
