#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "ops/activations.h"
#include "ops/feed_forward/experts.h"
#include "ops/feed_forward/late_experts.h"
#include "ops/op.h"
#include "program/expert_guesses.h"
#include "threads/arena.h"
#include "threads/pool.h"

namespace runtime {

// Memory that another processor shares with the pool. A layer's ticket is its index plus one.
// The sender fills a row and then writes the ticket to that row's flag. Once every row has come,
// the pool fills the results and then writes the ticket to `answered`.
struct Mailbox {
  std::span<int32_t> posted;      // [capacity]
  std::span<int32_t> answered;    // one flag
  std::span<const float> inputs;  // [capacity][width]
  std::span<const float> routes;  // [capacity][2 * top_k], as Route writes them
  std::span<float> results;       // [capacity][width]
  std::span<int32_t> guesses;     // [layer][ExpertGuesses::kMost]
};

// One shard of a layer's experts.
struct ExpertShard {
  int team;
  std::shared_ptr<Experts> experts;
  std::shared_ptr<LateExperts> late{};  // of those, if some may not be in memory

  Op& op() const { return late ? static_cast<Op&>(*late) : *experts; }
  const Activations& output() const { return experts->routed().output(); }
};

// Runs layers of experts as their inputs arrive in a mailbox. The sender calls nothing, so it can
// be a captured GPU graph, and the pool stays awake from the first layer to the last.
class ExpertQueue {
 public:
  using Layer = std::vector<ExpertShard>;

  // There is one arena for each team. The mailbox must outlive the queue.
  ExpertQueue(std::shared_ptr<Pool> pool, std::vector<std::shared_ptr<Arena>> arenas,
              std::vector<Layer> layers, Mailbox mailbox);

  // Answers the layers from `first` up to `stop`, each of `rows` rows, on the calling thread and
  // the pool. Returns the first that was not posted within `patience`, or else `stop`.
  int serve(int first, int stop, int rows, std::chrono::duration<double> patience);

  // Time spent computing since the last call, without the waits for the sender.
  double take_busy_seconds();

 private:
  void check(const ExpertShard& shard) const;
  ExpertGuesses guessed_reads(int index, int stop, const Worker& worker) const;
  bool await_rows(int ticket, int rows, std::chrono::duration<double> patience,
                  ExpertGuesses& guesses) const;
  void compute(const ExpertShard& shard, const Step& step, int rows, Worker& worker,
               ExpertGuesses& next) const;
  void add_shards(const Layer& layer, int row, int column) const;

  std::shared_ptr<Pool> pool_;
  std::vector<std::shared_ptr<Arena>> arenas_;
  std::vector<Layer> layers_;
  Mailbox mailbox_;
  std::vector<std::vector<uint8_t*>> scratch_;  // [team][worker]
  std::chrono::duration<double> busy_{};
  std::mutex serving_;
};

}  // namespace runtime
