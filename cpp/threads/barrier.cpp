#include "threads/barrier.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <climits>

namespace runtime {
namespace {

using Clock = std::chrono::steady_clock;

// Spinning covers the uneven end of a phase. Staying awake covers Python's work between two
// steps; waking a sleeper would cost about as much again.
constexpr auto kSpinTime = std::chrono::microseconds(200);
constexpr auto kAwakeTime = std::chrono::milliseconds(2);

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

}  // namespace

void Signal::advance() {
  value_.fetch_add(1);
  if (sleepers_.load() != 0) syscall(SYS_futex, &value_, FUTEX_WAKE_PRIVATE, INT_MAX, 0, 0, 0);
}

void Signal::wait_past(uint32_t seen, bool spin) {
  const auto start = Clock::now();
  for (auto waited = Clock::duration(); waited < (spin ? kAwakeTime : kSpinTime);
       waited = Clock::now() - start) {
    for (int poll = 0; poll < (spin ? 64 : 1); ++poll) {
      if (value() != seen) return;
      relax();
    }
    if (!spin || waited > kSpinTime) sched_yield();
  }
  sleepers_.fetch_add(1);
  while (value_.load() == seen) syscall(SYS_futex, &value_, FUTEX_WAIT_PRIVATE, seen, 0, 0, 0);
  sleepers_.fetch_sub(1);
}

void Barrier::arrive_and_wait() {
  const uint32_t round = round_.value();
  if (arrived_.fetch_add(1, std::memory_order_acq_rel) + 1 < parties_) {
    round_.wait_past(round, spin_);
    return;
  }
  arrived_.store(0, std::memory_order_relaxed);
  round_.advance();
}

}  // namespace runtime
