#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "threads/affinity.h"
#include "threads/barrier.h"

namespace runtime {

// One thread's view of the pool during a job. Every worker of a team must make the same calls.
class alignas(64) Worker {
 public:
  int team() const { return team_; }
  int index() const { return index_; }

  // Where a worker's own range of `count` tasks begins. Rounding up gives a lone task to the first
  // worker, whose cache holds the last lone task's rows.
  static int first_task(int count, int index, int team_size) {
    return static_cast<int>((int64_t{count} * index + team_size - 1) / team_size);
  }

  // How far off the next neighbour to steal from is, or `team_size` if there is none. Looking at
  // every one is worth its time only in a long round.
  static int next_distance(int distance, int count, int team_size) {
    constexpr int kLongRound = 32;  // tasks for each worker
    if (count <= team_size) return team_size;
    return distance == 0 || count >= kLongRound * team_size ? distance + 1 : 2 * distance;
  }

  // Runs `task(i)` once for each i below `count` across the team, and waits for the team. A worker
  // takes its own contiguous range in order, then steals from the far end of its neighbours'.
  template <class Task>
  void share(int count, Task&& task) {
    if (count > 0) share(count, task, [] {});
  }
  // Ends as Barrier::arrive_and_wait.
  template <class Task, class Then, class Meanwhile = Idle>
  void share(int count, Task&& task, Then&& then, Meanwhile&& meanwhile = {}) {
    const int size = static_cast<int>(mates_.size());
    for (int i = 0; (i = claim(*this, count, kFromFront)) >= 0;) task(i);
    for (int distance = 0; (distance = next_distance(distance, count, size)) < size;) {
      Worker& victim = *mates_[(index_ + distance) % size];
      for (int i = 0; (i = claim(victim, count, kFromBack)) >= 0;) task(i);
    }
    round_ ^= 1;
    taken_[round_].store(0, std::memory_order_relaxed);
    wait_for_team(then, meanwhile);
  }

  template <class Then, class Meanwhile = Idle>
  void wait_for_team(Then&& then, Meanwhile&& meanwhile = {}) {
    team_barrier_->arrive_and_wait(index_, then, meanwhile);
  }
  // One worker of each team crosses to the others' nodes.
  void wait_for_all_teams() {
    wait_for_team([this] { all_teams_->arrive_and_wait(team_, [] {}); });
  }

 private:
  friend class Pool;

  // A range's state counts the tasks taken from its front (low half) and back (high half).
  static constexpr uint64_t kFromFront = 1;
  static constexpr uint64_t kFromBack = uint64_t{1} << 32;

  int claim(Worker& owner, int count, uint64_t end) const;

  int team_ = 0;
  int index_ = 0;
  std::vector<Worker*> mates_;
  Barrier* team_barrier_ = nullptr;
  Barrier* all_teams_ = nullptr;
  // Rounds alternate between two states, so one can be reset while the other is in use.
  alignas(64) std::atomic<uint64_t> taken_[2] = {};
  alignas(64) int round_ = 0;
};

// Pinned threads in teams, one team for each NUMA node. The caller of `run` is the first worker.
class Pool {
 public:
  using Cpus = std::vector<int>;
  using Team = std::vector<Cpus>;
  using Job = std::function<void(Worker&)>;

  Pool(const std::vector<Team>& teams, bool spin);
  ~Pool();
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  int teams() const { return static_cast<int>(team_sizes_.size()); }
  int team_size(int team) const { return team_sizes_.at(team); }
  const std::vector<int>& team_sizes() const { return team_sizes_; }
  bool spins() const { return spin_; }
  bool pinning_denied() const { return pinning_denied_; }

  // Runs `job`, which must not throw, on every worker and returns when all are done.
  void run(const Job& job);

 private:
  void pin(size_t worker);
  void serve(size_t worker);
  void stop();

  Signal posted_;
  std::vector<int> team_sizes_;
  std::vector<Affinity> affinities_;
  std::vector<std::unique_ptr<Worker>> workers_;
  std::vector<std::unique_ptr<Barrier>> barriers_;  // each team's, then the teams'
  std::vector<std::thread> threads_;
  std::mutex running_;
  const Job* job_ = nullptr;  // null tells the threads to end
  std::atomic<bool> pinning_denied_{false};
  bool spin_;
  int owner_process_;
};

}  // namespace runtime
