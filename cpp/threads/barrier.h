#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

namespace runtime {

// A counter that threads wait on: they spin, then yield, then sleep.
class alignas(64) Signal {
 public:
  uint32_t value() const { return value_.load(std::memory_order_acquire); }
  void advance() { advance_to(value_.load(std::memory_order_relaxed) + 1); }
  // One thread advances it at a time.
  void advance_to(uint32_t value);
  // Without `spin` (more threads than cores) a waiter gives its core away at once.
  void wait_past(uint32_t seen, bool spin);
  void wait_to_reach(uint32_t wanted, bool spin);

 private:
  std::atomic<uint32_t> value_{0};
  std::atomic<uint32_t> sleepers_{0};
};

struct Idle {
  bool operator()() const { return false; }
};

// Neighbours, which mostly share a cache, arrive on a counter of their own, and the last of them on
// the common one.
class Barrier {
 public:
  Barrier(int parties, bool spin);

  // The last to arrive calls `then`, before anyone passes. Until then the others call `meanwhile`,
  // for as long as it returns true.
  template <class Then, class Meanwhile = Idle>
  void arrive_and_wait(int party, Then&& then, Meanwhile&& meanwhile = {}) {
    const uint32_t round = round_.value();
    if (!is_last(party)) {
      while (meanwhile()) {
        if (round_.value() != round) return;
      }
      round_.wait_past(round, spin_);
      return;
    }
    then();
    round_.advance_to(round + 1);
  }

 private:
  static constexpr int kNeighbours = 8;

  struct alignas(64) Counter {
    std::atomic<int> arrived{0};
    int parties = 0;

    bool is_filled_by_arrival();
  };

  bool is_last(int party);

  Signal round_;
  Counter common_;
  std::vector<Counter> groups_;
  bool spin_;
};

}  // namespace runtime
