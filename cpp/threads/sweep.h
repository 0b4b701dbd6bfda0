#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <vector>

namespace runtime {

// Lanes that each go through the same steps in order. A task takes a range of lanes through them
// together. Such tasks are long and few, so one that ends early takes over half of a slower one's
// lanes from its next step on.
class Sweep {
 public:
  // While no task runs. `tasks` will each call `run`, with ranges that do not overlap.
  void reset(int lanes, int steps, int tasks);

  // Calls `work(step, first lane, end lane)`.
  template <class Work>
  void run(int first, int end, Work&& work) {
    begin(first, {0, end});
    for (std::optional<int> lane = first; lane; lane = take_over()) {
      for (Progress now = claim(*lane); now.step < steps_; now = claim(*lane))
        work(now.step, *lane, now.end);
    }
  }

 private:
  // Of the range that starts at a lane, if one does.
  struct alignas(8) Progress {
    int32_t step = 0;  // the next to begin
    int32_t end = 0;
  };
  struct alignas(64) Lane {
    std::atomic<Progress> progress;
  };

  void begin(int lane, Progress progress);
  Progress claim(int lane);
  // The first lane of a range that is now the caller's.
  std::optional<int> take_over();

  std::vector<Lane> lanes_;
  int steps_ = 0;
  std::atomic<int> tasks_to_begin_ = 0;
};

}  // namespace runtime
