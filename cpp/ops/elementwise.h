#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ops/activations.h"
#include "ops/op.h"

namespace runtime {

enum class Activation : uint8_t { kNone, kSilu, kSigmoid, kSoftplus };

struct Columns {
  ActivationsPtr rows;
  int start;
  int width;

  const float* floats(int row) const { return rows->floats(row) + start; }
  // Throws unless they lie in `rows`, and that has floats for all the rows of `output`.
  void check(const Activations& output) const;
};

// activation(x) * by. Each value of a narrower `by` serves an equal run of `x`, such as a head.
struct Product {
  Columns x;
  Activation activation;
  std::optional<Columns> by;
  Glu glu{};  // what kSilu stands for, with `by` as the up values
};

// Products side by side: the slices, concatenations and gates that no other op has fused.
class Elementwise : public RowOp {
 public:
  Elementwise(std::vector<Product> products, ActivationsPtr output);

  size_t scratch_bytes() const override { return 2 * sizeof(float) * output_->width(); }

 protected:
  int checked_rows(const Step& step) const override { return output_->rows_in(step); }
  void run_row(const Step& step, int row, float* scratch) override;
  Cost row_cost(const Step& step, int row) const override;

 private:
  std::vector<Product> products_;
  ActivationsPtr output_;
};

}  // namespace runtime
