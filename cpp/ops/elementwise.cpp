#include "ops/elementwise.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"

namespace runtime {
namespace {

// Each of the factor's values, repeated to fill `width`.
void spread(const std::optional<Columns>& by, int row, int width, float* out) {
  if (!by) {
    std::fill_n(out, width, 1.0F);
    return;
  }
  const float* values = by->floats(row);
  const int run = width / by->width;
  if (run == 1) {
    std::copy_n(values, width, out);
    return;
  }
  for (int i = 0; i < by->width; ++i) out = std::fill_n(out, run, values[i]);
}

// max(x, 0) - log(1 - t) for t = sigmoid(-|x|). The logarithm is a series in t / (2 - t), which is
// at most a third, so that a gate as wide as all the heads takes no scalar call.
void softplus_each(const Kernels& kernels, const float* x, int count, float* room, float* out) {
  std::transform(x, x + count, room, [](float value) { return -std::abs(value); });
  std::fill_n(out, count, 1.0F);
  kernels.sigmoid_multiply(out, room, count);
  for (int i = 0; i < count; ++i) {
    const float z = out[i] / (2 - out[i]);
    const float square = z * z;
    float series = 0;
    for (const float odd : {13.0F, 11.0F, 9.0F, 7.0F, 5.0F, 3.0F, 1.0F})
      series = series * square + 2 / odd;
    out[i] = (x[i] - room[i]) / 2 + z * series;
  }
}

}  // namespace

Elementwise::Elementwise(std::vector<Product> products, ActivationsPtr output)
    : products_(std::move(products)), output_(std::move(output)) {
  kernels_of(output_);
  int64_t width = 0;
  for (const auto& [x, activation, by, glu] : products_) {
    x.check(*output_);
    if (by) by->check(*output_);
    require(!by || x.width % by->width == 0, "a factor does not divide its columns");
    width += x.width;
  }
  require(width == output_->width(), "the products do not fill their output");
}

void Columns::check(const Activations& output) const {
  require(rows && rows->has(Encoding::kF32), "a product needs floats");
  require(start >= 0 && width > 0 && width <= rows->width() - start,
          "the columns lie outside their row");
  require(rows->row_set() == output.row_set() && rows->capacity() >= output.capacity(),
          "a product and its output have different rows");
}

void Elementwise::run_row(const Step& /*step*/, int row, float* scratch) {
  const Kernels& kernels = output_->kernels();
  float* factors = scratch + output_->width();
  float* out = scratch;
  for (const auto& [x, activation, by, glu] : products_) {
    const float* values = x.floats(row);
    if (activation == Activation::kSigmoid) {
      spread(by, row, x.width, out);
      kernels.sigmoid_multiply(out, values, x.width);
    } else {
      if (activation == Activation::kSoftplus) {
        softplus_each(kernels, values, x.width, factors, out);
      } else {
        std::copy_n(values, x.width, out);
      }
      spread(by, row, x.width, factors);
      if (activation == Activation::kSilu) {
        kernels.glu(out, factors, glu, x.width);
      } else {
        kernels.scale_each(out, factors, x.width);
      }
    }
    out += x.width;
  }
  output_->store(row, 0, scratch, output_->width());
  output_->finish_row(row);
}

Cost Elementwise::row_cost(const Step& /*step*/, int /*row*/) const {
  Cost total = output_->store_cost(output_->width());
  for (const auto& [x, activation, by, glu] : products_)
    total += x.rows->read_cost(x.width + (by ? by->width : 0), *output_);
  return total;
}

}  // namespace runtime
