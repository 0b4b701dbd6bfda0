#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace runtime {

// One queue for all the products of a few experts: every gate and up, a shared expert's down, and
// then every down. A down waits only for its own expert, which has mostly ended long before, so
// memory is never idle between the two halves. Pieces begin long, and halve towards the end.
class Flow {
 public:
  enum class Kind : uint8_t { kGateUp, kShared, kDown };
  // What one expert has of a kind.
  struct Extent {
    int panels;
    size_t panel_bytes;
  };
  // Some panels of one expert. There are none past the last piece.
  struct Piece {
    Kind kind = Kind::kGateUp;
    int group = 0;
    int first = 0;
    int count = 0;
  };

  // The pieces that one worker takes.
  class Reader {
   public:
    Reader(Flow& flow, int worker) : flow_(&flow), worker_(worker) {}
    Piece next();

   private:
    Flow* flow_;
    int worker_;
    int looked_at_ = 0;  // of its turns
    size_t run_ = 0;
  };

  Flow(Extent gate_up, Extent shared, Extent down) : extents_{gate_up, shared, down} {}

  void prepare(int most_groups, int workers);
  // Guessed experts are dealt round the workers before it is known whether they are right, so that
  // each can fetch its pieces into its own cache. `group` is here the guess's rank.
  Piece dealt(int worker, int turn) const;
  // While nobody reads. `guessed` has each guess's group, once at most, or -1 for a wrong one. If
  // any is right, all the workers must read at the same time.
  void reset(int groups, std::span<const int> guessed);

  // After a piece of a gate and up. Whoever ends an expert's last calls `then`, before any down.
  template <class Then>
  void end(const Piece& piece, Then&& then) {
    std::atomic<int>& left = groups_[piece.group].left;
    if (left.fetch_sub(piece.count, std::memory_order_acq_rel) > piece.count + 1) return;
    then();
    left.store(0, std::memory_order_release);
  }
  bool is_ready(int group) const {
    return groups_[group].left.load(std::memory_order_acquire) == 0;
  }

 private:
  struct alignas(64) Counter {
    std::atomic<int> left;
  };
  // Pieces like the first, one after another, up to this place in the queue.
  struct Run {
    Piece first;
    int begin;
    int end;
  };

  const Extent& extent(Kind kind) const { return extents_[static_cast<int>(kind)]; }
  int granules() const;
  int turns() const;
  int dealt_panels(int rank) const;
  void cut(Piece rest, size_t& bytes_left);

  Extent extents_[3];
  int workers_ = 1;
  std::span<const int> guessed_;
  int half_of_turns_ = 0;  // in which the guesses are dealt
  std::vector<Run> runs_;
  std::vector<Counter> groups_;  // the panels of each gate that have yet to end, plus one
  Counter queue_{};              // pieces
};

}  // namespace runtime
