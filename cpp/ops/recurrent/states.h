#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>

#include "base/error.h"
#include "ops/op.h"
#include "ops/step.h"
#include "threads/arena.h"

namespace runtime {

// Where a recurrent op keeps its states, and how many a batch may name.
struct StateSlots {
  std::shared_ptr<Arena> arena;
  int count;
};

// The most guesses of one sequence that a recurrent op can take back.
constexpr int kMaxDrafted = 7;

// What an op remembers of each sequence, in equal parts that its tasks take alone.
//
// A part is the state after the last known token, and then a journal with the inputs of the guesses
// that followed. Guesses run in the task's scratch. The next step's `past` tells how many
// were right, and it replays those, so a step reads and writes the state once whatever it guesses.
class States {
 public:
  // Tokens that an op takes at once: the last step's right guesses, known tokens, and new guesses.
  struct Block {
    int first_row;  // of the first that is not replayed
    int replayed;
    int known;
    int drafted;

    int kept() const { return replayed + known; }
    int count() const { return kept() + drafted; }
    int row(int token) const { return first_row + token - replayed; }
  };

  static size_t part_bytes(size_t state_floats, size_t input_floats) {
    return sizeof(float) * (state_floats + kHeaderFloats + kMaxDrafted * input_floats);
  }

  explicit States(StateSlots slots) : slots_(std::move(slots)) {
    require(slots_.arena && slots_.count > 0 && slots_.count <= (1 << 12),
            "the number of states is out of range");
  }

  void allocate(int parts, size_t state_floats, size_t input_floats) {
    state_floats_ = state_floats;
    input_floats_ = input_floats;
    part_bytes_ = part_bytes(state_floats, input_floats);
    slot_bytes_ = part_bytes_ * parts;
    bytes_ = slots_.arena->allocate(slot_bytes_ * slots_.count);
  }

  uint8_t* bytes() const { return bytes_; }  // [slot][part]
  size_t slot_bytes() const { return slot_bytes_; }
  int count() const { return slots_.count; }

  void check(const Step& step) const {
    require(step.highest_state() < slots_.count, "a state is out of range");
    for (const Sequence& sequence : step.sequences())
      require(sequence.drafted <= kMaxDrafted, "a draft is too long to take back");
  }

  // What the sequence starts from, or null at its beginning, and where it leaves its state.
  const float* source(const Sequence& sequence, int part) const {
    return sequence.past == 0 ? nullptr : at(sequence.source_state, part);
  }
  float* target(const Sequence& sequence, int part) const {
    return at(sequence.target_state, part);
  }

  // The target, holding what the sequence starts from: all of it, or `count` floats from `first`.
  float* resume(const Sequence& sequence, int part) const {
    return resume(sequence, part, 0, state_floats_);
  }
  float* resume(const Sequence& sequence, int part, size_t first, size_t count) const {
    float* state = target(sequence, part) + first;
    if (sequence.past == 0) {
      std::fill_n(state, count, 0.0F);
    } else if (sequence.source_state != sequence.target_state) {
      std::copy_n(source(sequence, part) + first, count, state);
    }
    return state;
  }

  // Takes the sequence's tokens, up to `room` at a time, which is over twice kMaxDrafted.
  // `read(row, input)` gathers a token's inputs, and `advance(block)` takes the tokens that then
  // lie at `inputs`. The guesses come in the last block, and go into the journal.
  template <class Read, class Advance>
  void take(const Sequence& sequence, int part, float* inputs, int room, Read read,
            Advance advance) const {
    Block block{.first_row = sequence.first_row, .replayed = 0, .known = 0, .drafted = 0};
    if (const float* before = source(sequence, part)) {
      Header header{};
      std::memcpy(&header, before + state_floats_, sizeof header);
      const int64_t held = std::clamp(header.drafted, 0, kMaxDrafted);
      const int64_t right = std::clamp<int64_t>(int64_t{sequence.past} - header.known, 0, held);
      std::copy_n(before + state_floats_ + kHeaderFloats, right * input_floats_, inputs);
      block.replayed = static_cast<int>(right);
    }
    for (int left = sequence.length; left > 0; left -= block.known + block.drafted) {
      const int places = room - block.replayed;
      block.known = std::min(places, left - sequence.drafted);
      block.drafted = left <= places ? sequence.drafted : 0;
      for (int token = block.replayed; token < block.count(); ++token)
        read(block.row(token), inputs + token * input_floats_);
      std::copy_n(inputs + block.kept() * input_floats_, block.drafted * input_floats_,
                  target(sequence, part) + state_floats_ + kHeaderFloats);
      advance(block);
      block.first_row += block.known;
      block.replayed = 0;
    }
  }

  // Follows `take`, once no task has to read the old journal.
  void seal(const Sequence& sequence, int part) const {
    const Header header{sequence.past + sequence.length - sequence.drafted, sequence.drafted};
    std::memcpy(target(sequence, part) + state_floats_, &header, sizeof header);
  }

 private:
  struct Header {
    int32_t known;  // tokens that led to the state
    int32_t drafted;
  };
  static constexpr size_t kHeaderFloats = 16;  // a cache line

  float* at(size_t slot, int part) const {
    return reinterpret_cast<float*>(bytes_ + slot * slot_bytes_ + part * part_bytes_);
  }

  StateSlots slots_;
  size_t state_floats_ = 0;
  size_t input_floats_ = 0;
  size_t part_bytes_ = 0;
  size_t slot_bytes_ = 0;
  uint8_t* bytes_ = nullptr;
};

class RecurrentOp : public Op {
 public:
  const States& states() const { return states_; }

 protected:
  explicit RecurrentOp(StateSlots slots) : states_(std::move(slots)) {}
  void allocate_states(int parts, size_t state_floats, size_t input_floats) {
    states_.allocate(parts, state_floats, input_floats);
  }

 private:
  States states_;
};

}  // namespace runtime
