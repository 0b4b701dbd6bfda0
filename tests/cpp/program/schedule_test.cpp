#include "program/schedule.h"

#include <gtest/gtest.h>

#include <memory>
#include <utility>
#include <vector>

namespace runtime {
namespace {

// Two tasks in each stage, which read this much each.
class Reading : public Op {
 public:
  Reading(int stages, double kib) : stages_(stages), bytes_(kib * 1024) {}

  int stages() const override { return stages_; }
  void prepare(const Step& /*step*/, int /*workers*/) override {}
  int tasks(int stage) const override {
    EXPECT_LT(stage, stages_);
    return 2;
  }
  void run(const Step& /*step*/, int /*stage*/, int /*task*/, uint8_t* /*scratch*/) override {}
  Cost cost(const Step& /*step*/, int /*stage*/, int /*task*/) const override {
    return {.memory_bytes = bytes_};
  }

 private:
  int stages_;
  double bytes_;
};

TEST(ScheduleTest, ARoundHasTheTasksOfTheOpsWithItsStage) {
  const Ops ops = {std::make_shared<Reading>(1, 0), std::make_shared<Reading>(2, 0)};
  const Schedule schedule({{{ops, {}}}}, {1, 1});
  ASSERT_EQ(schedule.rounds(), 2);
  const auto task = [&](int round, int number) {
    return schedule.with_task(0, round, number,
                              [](Op& op, int, int own) { return std::pair(&op, own); });
  };
  EXPECT_EQ(schedule.tasks(0, 0), 4);
  EXPECT_EQ(task(0, 3), std::pair(ops[1].get(), 1));
  EXPECT_EQ(schedule.tasks(0, 1), 2);
  EXPECT_EQ(task(1, 0), std::pair(ops[1].get(), 0));
  EXPECT_EQ(schedule.tasks(1, 0) + schedule.tasks(1, 1), 0);
}

TEST(ScheduleTest, ALargerTeamLeavesLongerRoundsToOneWorker) {
  const Step step({{0}, {0, 1}, {0}, {0}, {}}, {});
  std::vector<Phase> phases;
  for (const double kib : {1, 8, 64}) phases.push_back({{{std::make_shared<Reading>(1, kib)}}});
  const auto first_shared_round = [&](int workers) {
    const Schedule schedule(phases, {workers});
    Schedule::Cursor cursor;
    schedule.advance(step, 0, cursor, schedule.rounds(), [](int, int) {}, [](int, int) {});
    return cursor.round;
  };
  EXPECT_EQ(first_shared_round(2), 1);
  EXPECT_EQ(first_shared_round(16), 2);
  EXPECT_EQ(first_shared_round(128), 2);
}

}  // namespace
}  // namespace runtime
