#include "ops/embed.h"

#include <utility>

#include "base/error.h"

namespace runtime {

Embed::Embed(std::vector<MatrixPtr> slices, ActivationsPtr output)
    : slices_(std::move(slices)), output_(std::move(output)) {
  require(!slices_.empty(), "an embedding needs a table");
  for (const MatrixPtr& slice : slices_) {
    require(slice != nullptr, "an embedding needs a table");
    require_rows(output_, slice->columns());
    vocabulary_ += slice->rows();
  }
  require(output_->row_set() == RowSet::kTokens, "every token is embedded");
}

int Embed::checked_rows(const Step& step) const {
  for (const int32_t token : step.tokens())
    require((token >= 0 && token < vocabulary_) || token == kGiven, "a token id is out of range");
  return output_->rows_in(step);
}

void Embed::run_row(const Step& step, int row, float* /*scratch*/) {
  int token = step.tokens()[row];
  if (token == kGiven) return;
  auto slice = slices_.begin();
  for (; token >= (*slice)->rows(); ++slice) token -= (*slice)->rows();
  const Matrix& table = **slice;
  output_->kernels().forms[table.format().form].dequantize(
      table.layout(), table.panel(0, token / kPanelRows), token % kPanelRows, output_->floats(row));
}

}  // namespace runtime
