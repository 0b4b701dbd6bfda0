#pragma once

#include <algorithm>
#include <memory>
#include <utility>

#include "base/error.h"
#include "ops/step.h"
#include "threads/arena.h"

namespace runtime {

// Where a recurrent op keeps its states, and how many a batch may name.
struct StateSlots {
  std::shared_ptr<Arena> arena;
  int count;
};

// What an op remembers of each sequence, in equal parts that its tasks take alone.
class States {
 public:
  explicit States(StateSlots slots) : slots_(std::move(slots)) {
    require(slots_.arena && slots_.count > 0 && slots_.count <= (1 << 12),
            "the number of states is out of range");
  }

  void allocate(int parts, size_t part_floats) {
    parts_ = parts;
    part_floats_ = part_floats;
    const size_t bytes = sizeof(float) * part_floats * parts * slots_.count;
    floats_ = reinterpret_cast<float*>(slots_.arena->allocate(bytes));
  }

  void check(const Step& step) const {
    require(step.highest_state() < slots_.count, "a state is out of range");
  }

  // The part that the sequence writes, holding what it starts from.
  float* resume(const Sequence& sequence, int part) const {
    float* state = at(sequence.target_state, part);
    if (sequence.past == 0) {
      std::fill_n(state, part_floats_, 0.0F);
    } else if (sequence.source_state != sequence.target_state) {
      std::copy_n(at(sequence.source_state, part), part_floats_, state);
    }
    return state;
  }

 private:
  float* at(size_t slot, int part) const { return floats_ + part_floats_ * (slot * parts_ + part); }

  StateSlots slots_;
  int parts_ = 0;
  size_t part_floats_ = 0;
  float* floats_ = nullptr;  // [slot][part]
};

}  // namespace runtime
