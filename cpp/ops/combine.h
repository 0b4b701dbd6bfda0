#pragma once

#include <vector>

#include "ops/activations.h"
#include "ops/op.h"

namespace runtime {

struct Term {
  ActivationsPtr value;
  float factor;
  ActivationsPtr gate{};  // if set, one logit for each row, whose sigmoid joins the factor
};

// A weight narrower than the row normalises each piece of that width alone. None is no norm.
struct Norm {
  std::vector<float> weight;
  float eps = 0;
};

// One pass over each row: adds terms in order (the residual, branches, other shards' partial sums),
// keeps the sum if asked, normalises and encodes. An output of the output rows picks them here.
class Combine : public RowOp {
 public:
  // `sum` may be null.
  Combine(std::vector<Term> terms, ActivationsPtr sum, Norm norm, ActivationsPtr output);

  size_t scratch_bytes() const override { return sizeof(float) * padded(output_->width()); }

 protected:
  int checked_rows(const Step& step) const override;
  void run_row(const Step& step, int row, float* scratch) override;

 private:
  std::vector<Term> terms_;
  ActivationsPtr sum_;
  Norm norm_;
  ActivationsPtr output_;
};

}  // namespace runtime
