#include "ops/feed_forward/experts.h"

#include <algorithm>
#include <utility>

namespace runtime {

Experts::Experts(ActivationsPtr input, ActivationsPtr routes, MatrixPtr gate, MatrixPtr up,
                 MatrixPtr down, const ActivationsPtr& hidden, ActivationsPtr output,
                 ExpertExtras extras, std::optional<LinearTerm> shared)
    : routed_(std::move(input), std::move(routes), std::move(gate), std::move(up), std::move(down),
              hidden, std::move(output), std::move(extras), std::move(shared)) {}

void Experts::arrange(const std::vector<int>& borrowed, bool in_parts) {
  in_parts_ = in_parts;
  routed_.borrow(borrowed);
}

size_t Experts::room_bytes() const {
  const GatedProjection& gated = routed_.gated();
  return std::max(
      {gated.gate().room_bytes(), gated.up().room_bytes(), routed_.down().room_bytes()});
}

void Experts::prepare(const Step& step, int workers) {
  routed_.prepare(step);
  few_.prepare(workers);
  many_.prepare(workers);
}

void Experts::start() {
  routed_.group();
  has_few_ = !in_parts_ && few_.start();
  if (!has_few_) many_.start();
}

int Experts::tasks(int stage) const {
  if (routed_.rows() == 0) return 0;
  if (stage == RoutedExperts::kGroup) return 1;
  return has_few_ ? few_.tasks(stage) : many_.tasks(stage);
}

void Experts::run(const Step& /*step*/, int stage, int task, uint8_t* scratch) {
  if (stage == RoutedExperts::kGroup) return start();
  has_few_ ? few_.run(stage, task, scratch) : many_.run(stage, task, scratch);
}

Cost Experts::cost(const Step& /*step*/, int stage, int task) const {
  if (stage == RoutedExperts::kGroup)
    return {.float_macs = Cost::kScalar * 4 * (routed_.rows() * routed_.top_k() + routed_.count())};
  return has_few_ ? few_.cost(stage, task) : many_.cost(stage, task);
}

void Experts::rehearse() {
  routed_.route_evenly();
  start();
}

}  // namespace runtime
