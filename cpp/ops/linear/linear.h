#pragma once

#include <vector>

#include "ops/activations.h"
#include "ops/linear/projection.h"
#include "ops/op.h"

namespace runtime {

// output = input · weightᵀ + bias, as floats.
class Linear : public Op {
 public:
  Linear(ActivationsPtr input, MatrixPtr weight, std::vector<float> bias, ActivationsPtr output);
  // Writes the step's logits from `first_column`, a multiple of 16, times `scale`, under any soft
  // `cap`.
  Linear(ActivationsPtr input, MatrixPtr weight, std::vector<float> bias, int first_column,
         float scale, float cap = 0);

  size_t scratch_bytes() const override { return kMatmulScratchBytes; }
  void prepare(const Step& step, int workers) override;
  int tasks(int /*stage*/) const override { return tiling_.tasks(); }
  void run(const Step& step, int stage, int task, uint8_t* scratch) override;
  ReadAhead weights(int task) const override {
    return ReadAhead(projection_.memory_of(tiling_.panels(task)));
  }
  Cost cost(const Step& step, int stage, int task) const override;

 private:
  ActivationsPtr input_;
  Projection projection_;
  ActivationsPtr output_;
  int first_column_ = 0;
  float scale_ = 1;
  float cap_ = 0;
  Tiling tiling_;
};

}  // namespace runtime
