// Tasks write plain memory, so that ThreadSanitizer checks the pool's ordering too.
#include "threads/pool.h"

#include <gtest/gtest.h>
#include <sched.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>

namespace runtime {
namespace {

using Counts = std::vector<int>;

std::vector<Pool::Team> unpinned(const Counts& sizes) {
  std::vector<Pool::Team> teams;
  for (const int size : sizes) teams.emplace_back(size);
  return teams;
}

// The deadline only keeps a failure from hanging.
template <class Condition>
bool eventually(Condition condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  return true;
}

// The kernel's state letter of each pool thread.
std::string worker_states() {
  std::string states;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string id, name, state;
    std::ifstream(task.path() / "stat") >> id >> name >> state;
    if (name.starts_with("(runtime-")) states += state;
  }
  return states;
}

Counts allowed_cpus() {
  cpu_set_t set;
  sched_getaffinity(0, sizeof(set), &set);
  Counts cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
  }
  return cpus;
}

void expect_each_task_once(const Counts& sizes, bool spin) {
  Pool pool(unpinned(sizes), spin);
  for (const int count : {0, 1, 2, 3, 7, 8, 9, 100, 1001}) {
    std::vector<Counts> runs(sizes.size(), Counts(count));
    pool.run([&](Worker& worker) {
      worker.share(count, [&](int task) { ++runs[worker.team()].at(task); });
    });
    EXPECT_EQ(runs, std::vector<Counts>(sizes.size(), Counts(count, 1))) << count << " tasks";
  }
}

TEST(PoolTest, RunsEveryTaskOnce) {
  for (const int size : {1, 2, 3, 8}) expect_each_task_once({size}, false);
  expect_each_task_once({2}, true);
}

TEST(PoolTest, EachTeamRunsEveryTask) { expect_each_task_once({3, 1, 2}, false); }

TEST(PoolTest, WorksWithMoreThreadsThanCores) {
  expect_each_task_once({std::min(256, 4 * static_cast<int>(allowed_cpus().size()) + 1)}, false);
}

TEST(PoolTest, EveryWorkerGetsTheJob) {
  Pool pool(unpinned({2, 3}), false);
  std::vector<Counts> calls = {Counts(2), Counts(3)};
  pool.run([&](Worker& worker) { ++calls.at(worker.team()).at(worker.index()); });
  EXPECT_EQ(calls, (std::vector<Counts>{{1, 1}, {1, 1, 1}}));
}

TEST(PoolTest, AnIdleWorkerStealsFromTheFarEnd) {
  Pool pool(unpinned({2}), false);
  std::vector<Counts> order(2);
  std::atomic<bool> first_started = false;
  std::atomic<int> done = 0;
  pool.run([&](Worker& worker) {
    worker.share(8, [&](int task) {
      order[worker.index()].push_back(task);
      if (task == 0) first_started = true;
      EXPECT_TRUE(eventually([&] { return task == 0 ? done == 7 : first_started.load(); }));
      ++done;
    });
  });
  EXPECT_EQ(order, (std::vector<Counts>{{0}, {4, 5, 6, 7, 3, 2, 1}}));
}

TEST(PoolTest, ARoundSeesAllOfTheLastOne) {
  constexpr int kTasks = 13;
  Pool pool(unpinned({4}), false);
  Counts values[2] = {Counts(kTasks), Counts(kTasks)};
  pool.run([&](Worker& worker) {
    for (int round = 0; round < 200; ++round) {
      worker.share(kTasks, [&](int task) {
        values[1 - round % 2][task] = std::ranges::min(values[round % 2]) + 1;
      });
    }
  });
  EXPECT_EQ(values[0], Counts(kTasks, 200));
}

TEST(PoolTest, TeamsMeetAfterDifferentNumbersOfRounds) {
  Pool pool(unpinned({2, 1, 2}), false);
  Counts rounds(3);
  std::vector<Counts> seen(3);
  pool.run([&](Worker& worker) {
    for (int round = 0; round <= 10 * worker.team(); ++round) {
      worker.share(1, [&](int) { ++rounds[worker.team()]; });
    }
    worker.wait_for_all_teams();
    worker.share(1, [&](int) { seen[worker.team()] = rounds; });
  });
  EXPECT_EQ(seen, std::vector<Counts>(3, {1, 11, 21}));
}

TEST(PoolTest, IsReusedByCallersOnSeveralThreads) {
  Pool pool(unpinned({3}), false);
  Counts runs(5);
  const auto call = [&] {
    for (int job = 0; job < 100; ++job) {
      pool.run([&](Worker& worker) { worker.share(5, [&](int task) { ++runs[task]; }); });
    }
  };
  std::thread other(call);
  call();
  other.join();
  EXPECT_EQ(runs, Counts(5, 200));
}

TEST(PoolTest, IdleWorkersSleepWakeAndEnd) {
  {
    Pool pool(unpinned({3}), true);
    std::atomic<int> calls = 0;
    for (int job = 1; job <= 2; ++job) {
      EXPECT_TRUE(eventually([] { return worker_states() == "SS"; })) << worker_states();
      pool.run([&](Worker&) { ++calls; });
      EXPECT_EQ(calls, 3 * job);
    }
  }
  EXPECT_TRUE(eventually([] { return worker_states().empty(); }));
}

TEST(PoolTest, PinsWorkersAndLetsTheCallerGo) {
  const Counts cpus = allowed_cpus();
  const Pool::Team team = {{cpus.back()}, {cpus.front()}};
  Pool pool({team}, false);
  Pool::Team during(2);
  pool.run([&](Worker& worker) { during[worker.index()] = allowed_cpus(); });
  EXPECT_EQ(during, team);
  EXPECT_EQ(allowed_cpus(), cpus);
  EXPECT_FALSE(pool.pinning_denied());
}

TEST(PoolTest, RunsUnpinnedWhenPinningIsDenied) {
  Pool pool({Pool::Team(2, {8191})}, false);
  std::atomic<int> calls = 0;
  pool.run([&](Worker&) { ++calls; });
  EXPECT_EQ(calls, 2);
  EXPECT_TRUE(pool.pinning_denied());
}

TEST(PoolTest, RefusesEmptyTeamsAndImpossibleCpus) {
  EXPECT_THROW(Pool({}, false), std::invalid_argument);
  EXPECT_THROW(Pool(unpinned({2, 0}), false), std::invalid_argument);
  EXPECT_THROW(Pool({Pool::Team(1, {-1})}, false), std::invalid_argument);
}

}  // namespace
}  // namespace runtime
