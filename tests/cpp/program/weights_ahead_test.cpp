#include "program/weights_ahead.h"

#include <gtest/gtest.h>

#include <memory>
#include <utility>
#include <vector>

namespace runtime {
namespace {

using Asked = std::vector<std::pair<int, int>>;  // an op's name, and a task

// Four tasks in each stage, of which only the first's may be asked about ahead of time.
class Noting : public Op {
 public:
  Noting(int name, int stages, size_t task_bytes, Asked& asked)
      : name_(name), stages_(stages), weights_(task_bytes), asked_(&asked) {}

  int stages() const override { return stages_; }
  void prepare(const Step& /*step*/, int /*workers*/) override {}
  int tasks(int stage) const override {
    EXPECT_EQ(stage, 0);
    return 4;
  }
  void run(const Step& /*step*/, int /*stage*/, int /*task*/, uint8_t* /*scratch*/) override {}
  Cost cost(const Step& /*step*/, int /*stage*/, int /*task*/) const override { return {}; }
  ReadAhead weights(int task) const override {
    asked_->emplace_back(name_, task);
    return ReadAhead(weights_);
  }

 private:
  int name_;
  int stages_;
  std::vector<uint8_t> weights_;
  Asked* asked_;
};

TEST(WeightsAheadTest, FetchesAWorkersOwnComingTasksUntilItsCacheIsFull) {
  Asked asked;
  std::vector<Phase> phases;
  for (const auto& [stages, kib] : {std::pair{1, 1}, {3, 0}, {1, 200}, {1, 200}, {1, 1}}) {
    const auto name = static_cast<int>(phases.size());
    phases.push_back({{{std::make_shared<Noting>(name, stages, kib << 10, asked)}}});
  }
  const Schedule schedule(phases, {2});
  WeightsAhead ahead(schedule, 0, 1);
  const auto wait_after = [&](int round) {
    while (ahead.step(round)) {
    }
    return std::exchange(asked, {});
  };
  EXPECT_EQ(wait_after(0), (Asked{{1, 2}, {1, 3}, {2, 2}, {2, 3}, {3, 2}}));
  EXPECT_EQ(wait_after(4), Asked{});  // the third phase's round
  EXPECT_EQ(wait_after(5), (Asked{{4, 2}, {4, 3}}));
  EXPECT_EQ(wait_after(6), Asked{});
}

}  // namespace
}  // namespace runtime
