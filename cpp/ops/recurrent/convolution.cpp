#include "ops/recurrent/convolution.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace runtime {

Convolution::Convolution(ActivationsPtr input, std::vector<float> weights, int dilation,
                         StateSlots slots, ActivationsPtr output, std::vector<float> bias)
    : RecurrentOp(std::move(slots)),
      input_(std::move(input)),
      weights_(std::move(weights)),
      bias_(std::move(bias)),
      dilation_(dilation),
      output_(std::move(output)) {
  constexpr int kMost = 64;
  require(input_ && input_->has(Encoding::kF32), "a convolution needs floats");
  require_rows(output_, input_->width());
  const size_t tap_size = size_t{kStrip} * strips();
  taps_ = static_cast<int>(weights_.size() / tap_size);
  require(taps_ > 1 && taps_ <= kMost && taps_ * tap_size == weights_.size() && dilation > 0 &&
              dilation <= kMost && (bias_.empty() || bias_.size() == tap_size),
          "a convolution's weights do not fit its input");
  remembered_ = (taps_ - 1) * dilation;
  allocate_states(strips(), size_t{kStrip} * remembered_, kStrip);
}

void Convolution::prepare(const Step& step, int /*workers*/) {
  require(input_->rows_in(step) == step.rows() && output_->rows_in(step) == step.rows(),
          "a convolution needs every token's row");
  states().check(step);
  tasks_ = static_cast<int>(step.sequences().size()) * strips();
}

void Convolution::run(const Step& step, int /*stage*/, int task, uint8_t* scratch) {
  const Sequence& sequence = step.sequences()[task / strips()];
  const int strip = task % strips();
  const int column = strip * kStrip;
  const int width = std::min(kStrip, input_->width() - column);
  const float* weights = &weights_[static_cast<size_t>(column) * taps_];
  const float* bias = bias_.empty() ? nullptr : &bias_[column];
  const auto place = [&](ptrdiff_t token) {
    return reinterpret_cast<float*>(scratch) + token * kStrip;
  };
  float* state = states().resume(sequence, strip);
  float* result = place(remembered_ + kBlockTokens);
  const auto read = [&](int row, float* input) {
    std::fill_n(std::copy_n(input_->floats(row) + column, width, input), kStrip - width, 0.0F);
  };
  const auto advance = [&](const States::Block& block) {
    for (int token = block.replayed; token < block.count(); ++token) {
      output_->kernels().convolve(place(token), ptrdiff_t{dilation_} * kStrip, weights, bias, taps_,
                                  kStrip, result);
      output_->store(block.row(token), column, result, width);
    }
    if (block.kept() > 0)
      std::copy(place(block.kept()), place(block.kept() + remembered_), place(0));
  };

  std::copy_n(state, remembered_ * kStrip, place(0));
  states().take(sequence, strip, place(remembered_), kBlockTokens, read, advance);
  std::copy_n(place(0), remembered_ * kStrip, state);
  states().seal(sequence, strip);
}

Cost Convolution::cost(const Step& step, int /*stage*/, int task) const {
  const int values = step.sequences()[task / strips()].length * kStrip;
  return Cost{.memory_bytes = 1.0 * sizeof(float) * kStrip * (remembered_ + taps_),
              .float_macs = 1.0 * values * taps_} +
         Cost::of_floats(values) + output_->store_cost(values);
}

}  // namespace runtime
