#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace runtime {

// Fetches memory into the second-level cache while a worker waits, in steps so short that it soon
// notices the end of the wait. A fetch never faults.
class ReadAhead {
 public:
  ReadAhead() = default;
  ReadAhead(const uint8_t* start, size_t bytes) : next_(start), end_(start + bytes) {}

  // False once there is nothing left.
  bool step() {
    constexpr ptrdiff_t kStepBytes = 2048;
    constexpr ptrdiff_t kLineBytes = 64;
    const ptrdiff_t bytes = std::min(kStepBytes, end_ - next_);
    for (ptrdiff_t at = 0; at < bytes; at += kLineBytes) __builtin_prefetch(next_ + at, 0, 2);
    next_ += bytes;
    return bytes > 0;
  }

 private:
  const uint8_t* next_ = nullptr;
  const uint8_t* end_ = nullptr;
};

}  // namespace runtime
