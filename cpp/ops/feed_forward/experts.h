#pragma once

#include <optional>
#include <vector>

#include "ops/feed_forward/few_choices.h"
#include "ops/feed_forward/many_choices.h"
#include "ops/feed_forward/routed_experts.h"
#include "ops/op.h"

namespace runtime {

// All of a layer's routed experts as one job. Its first stage groups the tokens by expert, and
// decides how the others go. Either way gives the same bits.
class Experts : public Op {
 public:
  // `routes` is Route's output; a negative expert there is a choice that is computed elsewhere.
  // `hidden` has a row for each choice of each token. `shared` is a shared expert's last product,
  // which the routed ones are added to.
  Experts(ActivationsPtr input, ActivationsPtr routes, MatrixPtr gate, MatrixPtr up, MatrixPtr down,
          const ActivationsPtr& hidden, ActivationsPtr output, ExpertExtras extras = {},
          std::optional<LinearTerm> shared = {});

  int stages() const override { return RoutedExperts::kStageCount; }
  size_t scratch_bytes() const override { return GatedProjection::kScratchBytes; }
  void prepare(const Step& step, int workers) override;
  int tasks(int stage) const override;
  void run(const Step& step, int stage, int task, uint8_t* scratch) override;
  Cost cost(const Step& step, int stage, int task) const override;
  void rehearse() override;

  const RoutedExperts& routed() const { return routed_; }
  FewChoices& few_choices() { return few_; }
  const ManyChoices& many_choices() const { return many_; }
  // Before the first stage. The `borrowed` experts are read from their files in this step, which
  // takes `room_bytes` more scratch. With `in_parts`, the second stage is run through
  // ManyChoices::gate_up.
  void arrange(const std::vector<int>& borrowed, bool in_parts);
  size_t room_bytes() const;

 private:
  void start();

  RoutedExperts routed_;
  FewChoices few_{routed_};
  ManyChoices many_{routed_};
  bool in_parts_ = false;
  bool has_few_ = false;
};

}  // namespace runtime
