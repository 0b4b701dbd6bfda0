#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

namespace runtime {

// Fetches one or two runs of memory into the second-level cache while a worker waits, in steps so
// short that it soon notices the end of the wait. A fetch never faults.
class ReadAhead {
 public:
  using Run = std::span<const uint8_t>;

  explicit ReadAhead(Run first = {}, Run second = {}) : runs_{first, second} {}

  size_t bytes_left() const { return runs_[0].size() + runs_[1].size(); }
  // False once there is nothing left.
  bool step() {
    constexpr size_t kStepBytes = 2048;
    constexpr size_t kLineBytes = 64;
    if (bytes_left() == 0) return false;
    for (Run& run : runs_) {
      const size_t bytes = std::min(kStepBytes, run.size());
      for (size_t at = 0; at < bytes; at += kLineBytes) __builtin_prefetch(run.data() + at, 0, 2);
      run = run.subspan(bytes);
    }
    return true;
  }

 private:
  Run runs_[2];
};

}  // namespace runtime
