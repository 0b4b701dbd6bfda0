#pragma once

#include <vector>

#include "ops/cache/cache.h"

namespace runtime {

// At the last token of every `period`, pools the latest `runs` periods of a cache. Other rows are
// zeros. A cached row has `runs` runs of values, of which the oldest period gives the first, and
// then perhaps as many logits, by whose softmax each channel weighs its tokens.
class Compress : public RowOp {
 public:
  // `bias`, if any, is [period][logits].
  Compress(CachePtr raw, int period, int runs, std::vector<float> bias, ActivationsPtr output);

  size_t scratch_bytes() const override;

 protected:
  int checked_rows(const Step& step) const override;
  void run_row(const Step& step, int row, float* scratch) override;
  Cost row_cost(const Step& step, int row) const override;

 private:
  CachePtr raw_;
  int period_;
  int runs_;
  std::vector<float> bias_;
  ActivationsPtr output_;
};

}  // namespace runtime
