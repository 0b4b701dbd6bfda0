#include "ops/feed_forward/late_experts.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace runtime {

LateExperts::LateExperts(std::shared_ptr<Experts> experts, std::shared_ptr<ExpertSupply> supply)
    : experts_(std::move(experts)), supply_(std::move(supply)) {
  require(experts_ && supply_ && supply_->request && supply_->await,
          "late experts need an op and a supply");
}

void LateExperts::prepare(const Step& step, int workers) {
  experts_->prepare(step, workers);
  asks_ = !supply_->is_complete;
  late_.clear();
  first_tasks_ = 0;
  regrouped_ = false;
}

// The wait is the first of two long tasks, so that it falls to the step's caller, and not to
// whoever leads the team. Only that thread can see a signal.
int LateExperts::tasks(int stage) const {
  if (stage == kAtHand) return first_tasks_;
  if (stage == kAwait) return late_.empty() ? 0 : 2;
  return stage == kArrived && late_.empty() ? 0 : experts_->tasks(own_stage(stage));
}

void LateExperts::run(const Step& step, int stage, int task, uint8_t* scratch) {
  if (stage == kGroup) {
    if (asks_) late_ = supply_->request(experts_->rows());
    std::ranges::sort(late_);
    experts_->run(step, kGroup, 0, scratch);
    first_tasks_ = experts_->tasks(kAtHand);
  } else if (stage == kAwait) {
    if (task == 0 && (regrouped_ = supply_->await())) experts_->run(step, kGroup, 0, scratch);
  } else if (!skips(stage, task)) {
    experts_->run(step, own_stage(stage), task, scratch);
  }
}

bool LateExperts::skips(int stage, int task) const {
  if (late_.empty() || regrouped_ || stage > kArrived) return false;
  return std::ranges::binary_search(late_, experts_->expert_of_task(task)) != (stage == kArrived);
}

Cost LateExperts::cost(const Step& step, int stage, int task) const {
  constexpr double kLong = 1 << 30;
  return stage == kAwait ? Cost{.memory_bytes = kLong}
                         : experts_->cost(step, own_stage(stage), task);
}

}  // namespace runtime
