#include "ops/feed_forward/gated.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace runtime {

GatedProjection::GatedProjection(Projection gate, Projection up, const ActivationsPtr& input,
                                 ActivationsPtr output, Glu glu)
    : gate_(std::move(gate)), up_(std::move(up)), glu_(glu), output_(std::move(output)) {
  gate_.require_input(input);
  up_.require_input(input);
  require(gate_.weight().count() == up_.weight().count() &&
              gate_.weight().rows() == up_.weight().rows(),
          "the gate and up weights differ in shape");
  require(output_ && output_->width() == gate_.weight().rows(),
          "a gated output has the wrong width");
}

void GatedProjection::apply(const PanelRange& panels, InputRows for_gate, InputRows for_up,
                            int first_output_row, uint8_t* scratch, const uint8_t* upcoming) const {
  const int column = panels.first * kPanelRows;
  const int count = std::min(panels.count * kPanelRows, output_->width() - column);
  const ptrdiff_t stride = padded(count);
  auto* gates = reinterpret_cast<float*>(scratch + kMatmulScratchBytes);
  float* ups = gates;
  if (has_gate()) {
    uint8_t* room = scratch + kConvertedMatmulBytes;
    if (gate_.converts_like(up_) &&
        gate_.convert(for_gate, room, kMatmulScratchBytes - kConvertedMatmulBytes) > 0) {
      for_gate.converted = for_up.converted = room;
    }
    ups += for_gate.count * stride;
    gate_.apply(panels, for_gate, gates, stride, scratch, up_.start_of(panels));
  }
  up_.apply(panels, for_up, ups, stride, scratch, upcoming);
  output_->kernels().glu(gates, ups, glu_, static_cast<int>(for_gate.count * stride));
  for (int row = 0; row < for_gate.count; ++row) {
    output_->store(first_output_row + row, column, gates + row * stride, count);
  }
}

Cost GatedProjection::cost(int panels, int rows) const {
  return (has_gate() ? gate_.cost(panels, rows) : Cost{}) + up_.cost(panels, rows) +
         output_->store_cost(rows * panels * kPanelRows);
}

GatedActivation::GatedActivation(ActivationsPtr input, MatrixPtr gate, std::vector<float> gate_bias,
                                 MatrixPtr up, std::vector<float> up_bias, ActivationsPtr output,
                                 Glu glu)
    : input_(std::move(input)),
      gated_({kernels_of(input_), std::move(gate), std::move(gate_bias)},
             {kernels_of(input_), std::move(up), std::move(up_bias)}, input_, std::move(output),
             glu) {}

void GatedActivation::prepare(const Step& step, int workers) {
  const int rows = input_->rows_in(step);
  require(gated_.output().rows_in(step) == rows, "an MLP's input and output have different rows");
  tiling_ = Tiling(gated_.gate().weight(), rows, GatedProjection::kGranule,
                   kTasksPerWorker * workers, gated_.gate().uses_tiles());
}

void GatedActivation::run(const Step& /*step*/, int /*stage*/, int task, uint8_t* scratch) {
  const int first_row = tiling_.first_row(task);
  const auto rows_for = [&](const Projection& projection) {
    return InputRows{input_->rows(projection.encoding()) + first_row, tiling_.row_count(task)};
  };
  gated_.apply(tiling_.panels(task), rows_for(gated_.gate()), rows_for(gated_.up()), first_row,
               scratch, gated_.gate().start_of(tiling_.panels(task + 1)));
}

Cost GatedActivation::cost(const Step& /*step*/, int /*stage*/, int task) const {
  return gated_.cost(tiling_.panels(task).count, tiling_.row_count(task));
}

}  // namespace runtime
