#include "ops/sparse/layer_norm.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/error.h"

namespace runtime {

LayerNorm::LayerNorm(ActivationsPtr input, std::vector<float> weight, std::vector<float> bias,
                     float eps, ActivationsPtr output)
    : input_(std::move(input)),
      weight_(std::move(weight)),
      bias_(std::move(bias)),
      eps_(eps),
      output_(std::move(output)) {
  require_rows(input_, static_cast<int>(weight_.size()));
  require(output_ && output_->width() == input_->width() &&
              output_->row_set() == input_->row_set() && bias_.size() == weight_.size(),
          "a norm's weight, bias and output differ in shape");
}

int LayerNorm::checked_rows(const Step& step) const {
  input_->rows_in(step);
  return output_->rows_in(step);
}

void LayerNorm::run_row(const Step& /*step*/, int row, float* scratch) {
  const int width = input_->width();
  const float* x = input_->floats(row);
  const auto mean = static_cast<float>(std::accumulate(x, x + width, 0.0) / width);
  std::transform(x, x + width, scratch, [mean](float value) { return value - mean; });
  output_->kernels().rms_norm(scratch, weight_.data(), eps_, width, scratch);
  output_->kernels().add_scaled(bias_.data(), 1, width, scratch);
  output_->store(row, 0, scratch, width);
  output_->finish_row(row);
}

}  // namespace runtime
