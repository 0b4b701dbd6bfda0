#include "ops/combine.h"

#include <cmath>
#include <utility>

#include "base/error.h"

namespace runtime {

Combine::Combine(std::vector<Term> terms, ActivationsPtr sum, Norm norm, ActivationsPtr output)
    : terms_(std::move(terms)),
      sum_(std::move(sum)),
      norm_(std::move(norm)),
      output_(std::move(output)) {
  require(output_ && !terms_.empty(), "a sum needs a term and an output");
  for (const Term& term : terms_) {
    require_rows(term.value, output_->width());
    require(term.value->row_set() == RowSet::kTokens || output_->row_set() == RowSet::kOutputs,
            "a term lacks rows that its sum has");
    if (term.gate) require_rows(term.gate, 1);
    require(!term.gate || term.gate->row_set() == term.value->row_set(),
            "a term and its gate have different rows");
  }
  if (sum_) require_rows(sum_, output_->width());
  require(!sum_ || sum_->row_set() == output_->row_set(), "a sum and its norm have different rows");
  require(norm_.weight.empty() || output_->width() % norm_.weight.size() == 0,
          "a norm's weight does not divide its input");
}

int Combine::checked_rows(const Step& step) const {
  for (const Term& term : terms_) {
    term.value->rows_in(step);
    if (term.gate) term.gate->rows_in(step);
  }
  if (sum_) sum_->rows_in(step);
  return output_->rows_in(step);
}

void Combine::run_row(const Step& step, int row, float* scratch) {
  const Kernels& kernels = output_->kernels();
  const int width = output_->width();
  float* sum = sum_ ? sum_->floats(row) : scratch;
  for (const Term& term : terms_) {
    const int source = term.value->row_set() == output_->row_set() ? row : step.outputs()[row];
    const auto apply = &term == terms_.data() ? kernels.scale : kernels.add_scaled;
    const float divisor = term.gate ? 1 + std::exp(-*term.gate->floats(source)) : 1;
    apply(term.value->floats(source), term.factor / divisor, width, sum);
  }
  const int piece = static_cast<int>(norm_.weight.size());
  for (int column = 0; piece > 0 && column < width; column += piece) {
    kernels.rms_norm(sum + column, norm_.weight.data(), norm_.eps, piece, scratch + column);
  }
  output_->store(row, 0, piece > 0 ? scratch : sum, width);
  output_->finish_row(row);
}

}  // namespace runtime
