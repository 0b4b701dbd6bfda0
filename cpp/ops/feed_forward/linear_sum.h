// Products that are added on their own team, so that a shard hands the others one partial sum.
#pragma once

#include <vector>

#include "ops/activations.h"
#include "ops/linear/projection.h"
#include "ops/op.h"

namespace runtime {

// input · weightᵀ, as a term of some op's output.
class LinearTerm {
 public:
  // `gate`, if set, has one logit for each row, whose sigmoid scales the product.
  LinearTerm(ActivationsPtr input, MatrixPtr weight, ActivationsPtr gate = {});

  const Projection& projection() const { return projection_; }
  void check(const ActivationsPtr& output) const;
  // `out` is the first row's, at the first panel.
  void apply(const PanelRange& panels, int first_row, int rows, float* out, ptrdiff_t stride,
             uint8_t* scratch, const uint8_t* upcoming = nullptr) const;

 private:
  ActivationsPtr input_;
  Projection projection_;
  ActivationsPtr gate_;
};

// The sum of the terms in order, a tile at a time.
class LinearSum : public Op {
 public:
  LinearSum(std::vector<LinearTerm> terms, ActivationsPtr output);

  size_t scratch_bytes() const override {
    return kMatmulScratchBytes + sizeof(float) * Tiling::kMaxRows * Tiling::kMaxColumns;
  }
  void prepare(const Step& step, int workers) override;
  int tasks(int /*stage*/) const override { return tiling_.tasks(); }
  void run(const Step& step, int stage, int task, uint8_t* scratch) override;
  ReadAhead weights(int task) const override {
    return ReadAhead(terms_.front().projection().memory_of(tiling_.panels(task)));
  }
  Cost cost(const Step& step, int stage, int task) const override;

 private:
  std::vector<LinearTerm> terms_;
  ActivationsPtr output_;
  Tiling tiling_;
};

}  // namespace runtime
