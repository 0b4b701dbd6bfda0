#pragma once

#include <vector>

#include "ops/activations.h"
#include "ops/linear/projection.h"
#include "ops/op.h"

namespace runtime {

// glu(gate · x, up · x), made and encoded a tile at a time so that it never leaves the cache.
// An ungated MLP gives its one matrix as both, and is multiplied by it once.
class GatedProjection {
 public:
  static constexpr size_t kTileFloats = size_t{Tiling::kMaxRows} * Tiling::kMaxColumns;
  static constexpr size_t kScratchBytes = kMatmulScratchBytes + 2 * kTileFloats * sizeof(float);
  // Tiles must hold whole blocks of the output.
  static constexpr int kGranule = kBlockColumns / kPanelRows;

  GatedProjection(Projection gate, Projection up, const ActivationsPtr& input,
                  ActivationsPtr output, Glu glu);

  const Projection& gate() const { return gate_; }
  const Projection& up() const { return up_; }
  const Activations& output() const { return *output_; }
  size_t panel_bytes() const {
    return up_.weight().layout().panel_bytes +
           (has_gate() ? gate_.weight().layout().panel_bytes : 0);
  }
  ReadAhead weights(const PanelRange& panels) const {
    return ReadAhead(up_.memory_of(panels),
                     has_gate() ? gate_.memory_of(panels) : ReadAhead::Run());
  }

  // The two inputs are the same rows, at most Tiling::kMaxRows, in each projection's encoding.
  void apply(const PanelRange& panels, InputRows for_gate, InputRows for_up, int first_output_row,
             uint8_t* scratch, const uint8_t* upcoming) const;
  Cost cost(int panels, int rows) const;

 private:
  bool has_gate() const { return &gate_.weight() != &up_.weight(); }

  Projection gate_;
  Projection up_;
  Glu glu_;
  ActivationsPtr output_;
};

// The first half of a dense MLP.
class GatedActivation : public Op {
 public:
  GatedActivation(ActivationsPtr input, MatrixPtr gate, std::vector<float> gate_bias, MatrixPtr up,
                  std::vector<float> up_bias, ActivationsPtr output, Glu glu = {});

  size_t scratch_bytes() const override { return GatedProjection::kScratchBytes; }
  void prepare(const Step& step, int workers) override;
  int tasks(int /*stage*/) const override { return tiling_.tasks(); }
  void run(const Step& step, int stage, int task, uint8_t* scratch) override;
  ReadAhead weights(int task) const override { return gated_.weights(tiling_.panels(task)); }
  Cost cost(const Step& step, int stage, int task) const override;

 private:
  ActivationsPtr input_;
  GatedProjection gated_;
  Tiling tiling_;
};

}  // namespace runtime
