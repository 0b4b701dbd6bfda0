#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "ops/feed_forward/experts.h"
#include "ops/op.h"

namespace runtime {

// Who brings a layer's experts into memory. Neither call may throw. Either may set a choice in the
// routes to -1, and so leave it out.
struct ExpertSupply {
  // Given the number of rows, starts on what their routes pick. Returns the experts yet to come,
  // and those to read from the files that their matrices were lent.
  std::function<std::pair<std::vector<int>, std::vector<int>>(int)> request;
  // Returns once those have come or failed, and says whether it changed the routes.
  std::function<bool()> await;
  std::atomic<bool> is_complete{false};  // then nothing is called
};

// Experts of which some may not be in memory. Those at hand, packed or in the page cache, compute
// while the others are read, and all are then summed as if none had been late.
class LateExperts : public Op {
 public:
  LateExperts(std::shared_ptr<Experts> experts, std::shared_ptr<ExpertSupply> supply);

  int stages() const override { return experts_->stages() + kAddedStages; }
  size_t scratch_bytes() const override {
    return experts_->scratch_bytes() + experts_->room_bytes();
  }
  void prepare(const Step& step, int workers) override;
  int tasks(int stage) const override;
  void run(const Step& step, int stage, int task, uint8_t* scratch) override;
  // A request may take the memory of the experts that earlier phases read.
  bool meets(int stage) const override { return asks_ && stage == kGroup; }
  Cost cost(const Step& step, int stage, int task) const override;

 private:
  // The first two are the experts' own, and their others follow.
  enum Stage : uint8_t { kGroup, kAtHand, kAwait, kArrived };
  static constexpr int kAddedStages = kArrived - kAtHand;

  static int own_stage(int stage) { return stage < kAwait ? stage : stage - kAddedStages; }

  std::shared_ptr<Experts> experts_;
  std::shared_ptr<ExpertSupply> supply_;
  int workers_ = 1;
  bool asks_ = false;
  std::atomic<bool> has_waited_{false};
  std::vector<int> late_;
  std::vector<int> borrowed_;
  bool regrouped_ = false;  // so the work on those at hand is lost
  int first_tasks_ = 0;     // of kAtHand
};

}  // namespace runtime
