#include "ops/feed_forward/late_experts.h"

#include <algorithm>
#include <tuple>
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
  borrowed_.clear();
  first_tasks_ = 0;
  regrouped_ = has_waited_ = false;
  workers_ = workers;
}

// The wait has a long task for each worker. The first falls to the step's caller, the only thread
// that can see a signal. The others sleep, and leave their cores to those who read and pack.
int LateExperts::tasks(int stage) const {
  if (stage == kAtHand) return first_tasks_;
  if (stage == kAwait) return late_.empty() ? 0 : workers_;
  return stage == kArrived && late_.empty() ? 0 : experts_->tasks(own_stage(stage));
}

void LateExperts::run(const Step& step, int stage, int task, uint8_t* scratch) {
  if (stage == kGroup) {
    if (asks_) std::tie(late_, borrowed_) = supply_->request(experts_->routed().rows());
    experts_->arrange(borrowed_, !late_.empty());
    std::ranges::sort(late_);
    experts_->run(step, kGroup, 0, scratch);
    first_tasks_ = experts_->tasks(kAtHand);
  } else if (stage == kAwait && task == 0) {
    regrouped_ = supply_->await();
    if (regrouped_) experts_->run(step, kGroup, 0, scratch);
    has_waited_ = true;
    has_waited_.notify_all();
  } else if (stage == kAwait) {
    has_waited_.wait(false);
  } else if (stage <= kArrived && !late_.empty() && !regrouped_) {
    experts_->many_choices().gate_up(task, scratch, late_, stage == kArrived);
  } else {
    experts_->run(step, own_stage(stage), task, scratch);
  }
}

Cost LateExperts::cost(const Step& step, int stage, int task) const {
  constexpr double kLong = 1 << 30;
  return stage == kAwait ? Cost{.memory_bytes = kLong}
                         : experts_->cost(step, own_stage(stage), task);
}

}  // namespace runtime
