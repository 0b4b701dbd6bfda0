#include "ops/feed_forward/taper.h"

#include <gtest/gtest.h>

#include <vector>

#include "support/numbers.h"
#include "threads/pool.h"

namespace runtime {
namespace {

TEST(TaperTest, TasksHalveTowardsEachWorkersEnd) {
  const Taper taper(2 * 51, 2, 4, 16);
  std::vector<int> lengths(taper.tasks());
  for (int task = 0; task < taper.tasks(); ++task)
    lengths[task] = taper[task].end - taper[task].first;
  EXPECT_EQ(lengths, (std::vector{3, 16, 16, 8, 4, 4, 3, 16, 16, 8, 4, 4}));
}

TEST(TaperTest, CoversEachUnitOnceAndGivesTheWorkersEqualShares) {
  Random random;
  for (int trial = 0; trial < 500; ++trial) {
    const int units = random.below(2 << random.below(12));
    const int workers = 1 + random.below(70);
    const int longest = 1 + random.below(16);
    const Taper taper(units, workers, 1 + random.below(8), longest);
    int covered = 0;
    for (int worker = 0; worker < workers; ++worker) {
      const int before = covered;
      for (int task = Worker::first_task(taper.tasks(), worker, workers);
           task < Worker::first_task(taper.tasks(), worker + 1, workers); ++task) {
        const auto [first, end] = taper[task];
        ASSERT_EQ(first, covered);
        ASSERT_TRUE(end >= first && end - first <= longest);
        covered = end;
      }
      EXPECT_LE(covered - before, ceil_div(units, workers));
    }
    EXPECT_EQ(covered, units);
  }
}

}  // namespace
}  // namespace runtime
