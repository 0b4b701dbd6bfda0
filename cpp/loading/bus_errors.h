// Keeps a mapped file that shrinks, or whose disk fails, from ending the process.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace runtime {

size_t page_bytes();

// A read-only mapping in which a page that raises SIGBUS is replaced by zeros. The handler walks a
// list of these without a lock, so none is ever freed.
struct GuardedRange {
  // Replaces these whole pages. Safe in a signal handler.
  bool lose(uint8_t* first, size_t length);
  // Those between two lost pages count as lost.
  bool has_lost(const uint8_t* first, size_t length) const;
  // Before the range is unmapped.
  void retire() { start = nullptr; }

  std::atomic<uint8_t*> start{nullptr};
  std::atomic<size_t> size{0};
  std::atomic<uintptr_t> lost_from{0};
  std::atomic<uintptr_t> lost_to{0};
  std::atomic<int> faults{0};
  GuardedRange* next = nullptr;
};

GuardedRange& guard_range(uint8_t* start, size_t size);
// Takes SIGBUS back from a handler that was set later, such as Python's faulthandler. Signals that
// are not ours go on to that one.
void keep_guarding();

}  // namespace runtime
