#pragma once

#include <vector>

#include "ops/activations.h"
#include "ops/attention/rope.h"
#include "ops/linear/projection.h"
#include "ops/op.h"

namespace runtime {

// Multiplies each head by its own matrix: the two projections around absorbed latent attention.
class HeadLinear : public Op {
 public:
  HeadLinear(const HeadPart& input, MatrixPtr weights, Lengths lengths, ActivationsPtr output);

  size_t scratch_bytes() const override;
  void prepare(const Step& step, int workers) override;
  int tasks(int /*stage*/) const override { return projection_.weight().count() * tiling_.tasks(); }
  void run(const Step& step, int stage, int task, uint8_t* scratch) override;
  ReadAhead weights(int task) const override {
    return ReadAhead(projection_.memory_of(tiling_.panels(task, task / tiling_.tasks())));
  }
  Cost cost(const Step& step, int stage, int task) const override;

 private:
  Projection projection_;
  HeadReader input_;
  Lengths lengths_;
  ActivationsPtr output_;
  std::vector<int> rows_;
  Tiling tiling_;
};

}  // namespace runtime
