#include "ops/linear/projection.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "onednn/matmul.h"

namespace runtime {

Projection::Projection(const Kernels& kernels, MatrixPtr weight, std::vector<float> bias)
    : kernels_(&kernels), weight_(std::move(weight)), bias_(std::move(bias)) {
  require(weight_ != nullptr, "a weight is missing");
  kernel_ = &kernels.forms[weight_->format().form];
  onednn_ = weight_->onednn();
  require(!onednn_ || onednn_->stands_in_for(*kernel_, *weight_),
          "oneDNN was set up for another type, width or instruction set");
  if (bias_.empty()) return;
  const ptrdiff_t rows = weight_->rows();
  require(std::cmp_equal(bias_.size(), rows * weight_->count()),
          "a bias is not as long as its weight");
  const ptrdiff_t stride = ptrdiff_t{weight_->panels()} * kPanelRows;
  std::vector<float> by_panel(stride * weight_->count());
  for (int matrix = 0; matrix < weight_->count(); ++matrix)
    std::copy_n(bias_.begin() + matrix * rows, rows, by_panel.begin() + matrix * stride);
  bias_ = std::move(by_panel);
}

void Projection::apply(const PanelRange& range, const InputRows& input, float* out,
                       ptrdiff_t stride, uint8_t* scratch, const uint8_t* upcoming) const {
  if (upcoming == nullptr)
    upcoming = start_of({range.matrix, range.first + range.count, 0, range.room});
  const Matmul job{&weight_->layout(),
                   start_of(range),
                   range.count,
                   input.rows,
                   input.count,
                   out,
                   stride,
                   scratch,
                   upcoming,
                   input.converted,
                   input.upcoming};
  range.room != nullptr ? multiply_from_file(range, job) : multiply(job);
  for (int row = 0; !bias_.empty() && row < input.count; ++row) {
    const size_t panel = static_cast<size_t>(range.matrix) * weight_->panels() + range.first;
    kernels_->add_scaled(&bias_[kPanelRows * panel], 1, range.count * kPanelRows,
                         out + row * stride);
  }
}

void Projection::multiply(const Matmul& job) const {
  if (onednn_) {
    onednn_->multiply(job);
  } else {
    kernel_->matmul(job);
  }
}

Cost Projection::cost(int panels, int rows) const {
  const int columns = padded(weight_->columns());
  Cost cost{.memory_bytes = static_cast<double>(panels * weight_->layout().panel_bytes),
            .shared_bytes = static_cast<double>(rows * encoded_bytes(encoding(), columns))};
  const bool in_floats = encoding() == Encoding::kF32 || encoding() == Encoding::kBf16;
  (in_floats ? cost.float_macs : cost.int8_macs) = 1.0 * rows * columns * panels * kPanelRows;
  return cost;
}

}  // namespace runtime
