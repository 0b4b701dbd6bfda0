#include "ops/projection.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace runtime {

Projection::Projection(const Kernels& kernels, MatrixPtr weight, std::vector<float> bias)
    : kernels_(&kernels), weight_(std::move(weight)), bias_(std::move(bias)) {
  require(weight_ != nullptr, "a weight is missing");
  kernel_ = &kernels.forms[weight_->format().form];
  if (bias_.empty()) return;
  require(std::cmp_equal(bias_.size(), weight_->rows()), "a bias is not as long as its weight");
  bias_.resize(padded(weight_->rows()));
}

void Projection::apply(const PanelRange& range, const InputRows& input, float* out,
                       ptrdiff_t stride, uint8_t* scratch, const uint8_t* upcoming) const {
  if (upcoming == nullptr) upcoming = weight_->panel(range.matrix, range.first + range.count);
  kernel_->matmul({&weight_->layout(), start_of(range), range.count, input.rows, input.count, out,
                   stride, scratch, upcoming});
  for (int row = 0; !bias_.empty() && row < input.count; ++row) {
    kernels_->add_scaled(&bias_[size_t{kPanelRows} * range.first], 1, range.count * kPanelRows,
                         out + row * stride);
  }
}

Tiling::Tiling(const Matrix& weight, int rows, int granule, int wanted)
    : panels_(weight.panels()), rows_(rows) {
  // A task that streams its weights should last a few microseconds. One with more rows works on
  // pairs of panels, and unpacks them again for each tile of rows.
  constexpr int kStreamingRows = 4;
  constexpr size_t kStreamedBytes = 48 << 10;
  constexpr int kFewestRows = 48;
  const bool streams = rows <= kStreamingRows;
  if (!streams) granule = 2;

  tile_rows_ = rows == 0 ? 1 : ceil_div(rows, ceil_div(rows, kMostRows));
  tile_panels_ = kMostPanels;
  while (tile_panels_ > granule &&
         (tasks() < (streams ? wanted : 4 * wanted) ||
          (streams && tile_panels_ * weight.layout().panel_bytes > kStreamedBytes))) {
    tile_panels_ /= 2;
  }
  while (2 * tasks() < wanted && tile_rows_ >= 2 * kFewestRows)
    tile_rows_ = ceil_div(tile_rows_, 2);
}

}  // namespace runtime
