#pragma once

#include "ops/activations.h"
#include "ops/linear/projection.h"
#include "ops/op.h"

namespace runtime {

// A block-diagonal product. Each matrix reads its columns in the writer's own encoding, so they
// are whole blocks; HeadLinear takes any width, and encodes them again for every task.
class GroupedLinear : public Op {
 public:
  GroupedLinear(ActivationsPtr input, MatrixPtr weights, ActivationsPtr output);

  size_t scratch_bytes() const override {
    return kMatmulScratchBytes + sizeof(float) * Tiling::kMaxRows * Tiling::kMaxColumns;
  }
  void prepare(const Step& step, int workers) override;
  int tasks(int /*stage*/) const override { return projection_.weight().count() * tiling_.tasks(); }
  void run(const Step& step, int stage, int task, uint8_t* scratch) override;
  ReadAhead weights(int task) const override {
    return ReadAhead(projection_.memory_of(tiling_.panels(task, task / tiling_.tasks())));
  }
  Cost cost(const Step& step, int stage, int task) const override;

 private:
  ActivationsPtr input_;
  Projection projection_;
  ActivationsPtr output_;
  Tiling tiling_;
};

}  // namespace runtime
