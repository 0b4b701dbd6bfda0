#pragma once

#include <atomic>
#include <cstdint>

namespace runtime {

// A counter that threads wait on: they spin, then yield, then sleep.
class alignas(64) Signal {
 public:
  uint32_t value() const { return value_.load(std::memory_order_acquire); }
  void advance();
  // Without `spin` (more threads than cores) a waiter gives its core away at once.
  void wait_past(uint32_t seen, bool spin);

 private:
  std::atomic<uint32_t> value_{0};
  std::atomic<uint32_t> sleepers_{0};
};

class Barrier {
 public:
  Barrier(int parties, bool spin) : parties_(parties), spin_(spin) {}
  void arrive_and_wait();

 private:
  Signal round_;
  alignas(64) std::atomic<int> arrived_{0};
  int parties_;
  bool spin_;
};

}  // namespace runtime
