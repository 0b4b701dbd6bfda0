#include "threads/sweep.h"

#include <gtest/gtest.h>

#include <chrono>
#include <numeric>
#include <thread>

namespace runtime {
namespace {

TEST(SweepTest, EveryLaneTakesEachStepOnceInOrderAndSlowLanesAreTakenOver) {
  constexpr int kTasks = 3;
  constexpr int kWidth = 5;
  constexpr int kSteps = 40;
  std::vector<int> in_order(kSteps);
  std::iota(in_order.begin(), in_order.end(), 0);
  Sweep sweep;
  for (int round = 0; round < 3; ++round) {
    sweep.reset(kTasks * kWidth, kSteps, kTasks);
    std::vector<std::vector<int>> steps(size_t{kTasks} * kWidth);
    std::atomic<int> begun = 0;
    std::atomic<bool> is_helped = false;
    const auto task = [&](int index) {
      sweep.run(index * kWidth, (index + 1) * kWidth, [&](int step, int first, int end) {
        if (step == 0 && first == index * kWidth) ++begun;
        while (begun < kTasks) std::this_thread::yield();
        if (index > 0 && first < kWidth) is_helped = true;
        if (index == 0 && !is_helped) std::this_thread::sleep_for(std::chrono::milliseconds(30));
        for (int lane = first; lane < end; ++lane) steps[lane].push_back(step);
      });
    };
    {
      std::vector<std::jthread> threads;
      threads.reserve(kTasks);
      for (int index = 0; index < kTasks; ++index) threads.emplace_back(task, index);
    }
    EXPECT_TRUE(is_helped);
    for (const std::vector<int>& lane : steps) EXPECT_EQ(lane, in_order);
  }
}

}  // namespace
}  // namespace runtime
