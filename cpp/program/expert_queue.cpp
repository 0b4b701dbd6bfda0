#include "program/expert_queue.h"

#include <algorithm>
#include <atomic>
#include <thread>
#include <utility>

#include "base/error.h"

namespace runtime {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than a GPU takes between two layers of decode. After it, the sender may need this core.
constexpr auto kSpinTime = std::chrono::microseconds(500);
constexpr int kColumnsPerSum = 512;
// One worker takes in so few rows sooner than the team would meet again.
constexpr int kMaxRowsAlone = 2;

// Experts look at nothing in a step but its number of rows.
Batch batch_with_outputs(int rows) { return {{0}, {0, 1}, {0}, {0}, std::vector<int32_t>(rows)}; }

void receive(const ExpertShard& shard, const Mailbox& mailbox, int row) {
  const auto store = [row](const Activations& target, std::span<const float> source) {
    target.store(row, 0, &source[static_cast<size_t>(row) * target.width()], target.width());
    target.finish_row(row);
  };
  store(shard.experts->routed().input(), mailbox.inputs);
  store(shard.experts->routed().routes(), mailbox.routes);
}

// Whether the worker that finds the rows also runs the op's first stage, which groups them.
bool starts_alone(const ExpertShard& shard, int rows) {
  return rows <= kMaxRowsAlone && shard.op().tasks(0) == 1;
}

}  // namespace

ExpertQueue::ExpertQueue(std::shared_ptr<Pool> pool, std::vector<std::shared_ptr<Arena>> arenas,
                         std::vector<Layer> layers, Mailbox mailbox)
    : pool_(std::move(pool)),
      arenas_(std::move(arenas)),
      layers_(std::move(layers)),
      mailbox_(mailbox) {
  require(pool_ && std::cmp_equal(arenas_.size(), pool_->teams()) &&
              std::ranges::count(arenas_, nullptr) == 0,
          "a queue needs an arena for each team");
  require(!mailbox_.posted.empty() && !mailbox_.answered.empty(), "a mailbox needs its flags");
  require(mailbox_.guesses.size() >= layers_.size() * ExpertGuesses::kMost,
          "a mailbox needs guesses for each layer");
  size_t scratch_bytes = 0;
  for (const Layer& layer : layers_) {
    require(!layer.empty(), "a layer needs a shard");
    for (const ExpertShard& shard : layer) {
      check(shard);
      require(shard.output().width() == layer.front().output().width(),
              "a layer's shards differ in width");
      scratch_bytes = std::max(scratch_bytes, shard.op().scratch_bytes());
    }
  }
  for (int team = 0; team < pool_->teams(); ++team) {
    for (uint8_t*& scratch : scratch_.emplace_back(pool_->team_size(team)))
      scratch = arenas_[team]->allocate(scratch_bytes);
  }
}

void ExpertQueue::check(const ExpertShard& shard) const {
  require(shard.experts && shard.team >= 0 && shard.team < pool_->teams(),
          "a shard needs an op and a team");
  const size_t capacity = mailbox_.posted.size();
  const auto require_fit = [&](const Activations& rows, size_t floats) {
    require(rows.row_set() == RowSet::kOutputs && rows.width() * capacity <= floats &&
                std::cmp_greater_equal(rows.capacity(), capacity),
            "a shard's rows do not match the mailbox");
  };
  require_fit(shard.experts->routed().input(), mailbox_.inputs.size());
  require_fit(shard.experts->routed().routes(), mailbox_.routes.size());
  require_fit(shard.output(), mailbox_.results.size());
}

int ExpertQueue::serve(int first, int stop, int rows, std::chrono::duration<double> patience) {
  require(first >= 0 && first <= stop && std::cmp_less_equal(stop, layers_.size()),
          "a layer is out of range");
  require(rows > 0 && std::cmp_less_equal(rows, mailbox_.posted.size()),
          "the rows do not fit the mailbox");
  const std::scoped_lock lock(serving_);
  const Step step(batch_with_outputs(rows), {});
  for (int index = first; index < stop; ++index) {
    for (const ExpertShard& shard : layers_[index])
      shard.op().prepare(step, pool_->team_size(shard.team));
  }
  if (first == stop) return stop;

  // The latest ticket that was waited for, negated if in vain. The first team to know decides.
  std::atomic<int> verdict = first;
  Clock::time_point start;
  pool_->run([&](Worker& worker) {
    ExpertGuesses guesses = guessed_reads(first, stop, worker);
    const auto read_ahead = [&] { return guesses.read_ahead(); };
    // For one worker of each team, while the others wait at the barrier that they are at anyway.
    const auto open = [&](int index) {
      const int ticket = index + 1;
      const bool has_come = await_rows(ticket, rows, patience, guesses);
      verdict.compare_exchange_strong(index, has_come ? ticket : -ticket);
      if (verdict != ticket) return;
      if (worker.team() == 0) start = Clock::now();
      guesses.hand_over();
      for (const ExpertShard& shard : layers_[ticket - 1]) {
        if (shard.team != worker.team() || !starts_alone(shard, rows)) continue;
        for (int row = 0; row < rows; ++row) receive(shard, mailbox_, row);
        shard.op().run(step, 0, 0, scratch_[worker.team()][worker.index()]);
      }
    };
    worker.wait_for_team([&] { open(first); }, read_ahead);
    for (int index = first; index < stop && verdict != -(index + 1); ++index) {
      const Layer& layer = layers_[index];
      guesses = guessed_reads(index + 1, stop, worker);
      for (const ExpertShard& shard : layer) {
        if (shard.team == worker.team()) compute(shard, step, rows, worker, guesses);
      }
      if (pool_->teams() > 1) worker.wait_for_all_teams();
      const int pieces = ceil_div(layer.front().output().width(), kColumnsPerSum);
      worker.share(
          worker.team() == 0 ? rows * pieces : 0,
          [&](int task) { add_shards(layer, task / pieces, task % pieces * kColumnsPerSum); },
          [&] {
            if (worker.team() == 0) {
              std::atomic_ref(mailbox_.answered[0]).store(index + 1, std::memory_order_release);
              busy_ += Clock::now() - start;
            }
            if (index + 1 < stop) open(index + 1);
          },
          read_ahead);
    }
  });
  return verdict < 0 ? -verdict - 1 : stop;
}

// For the team's first shard. Workers that share cores have no caches of their own.
ExpertGuesses ExpertQueue::guessed_reads(int index, int stop, const Worker& worker) const {
  if (index == stop || !pool_->spins()) return {};
  const auto shard = std::ranges::find(layers_[index], worker.team(), &ExpertShard::team);
  if (shard == layers_[index].end()) return {};
  return {mailbox_.guesses.subspan(index * ExpertGuesses::kMost, ExpertGuesses::kMost),
          shard->experts->few_choices(), worker.index()};
}

bool ExpertQueue::await_rows(int ticket, int rows, std::chrono::duration<double> patience,
                             ExpertGuesses& guesses) const {
  const auto start = Clock::now();
  for (int32_t& flag : mailbox_.posted.first(rows)) {
    while (std::atomic_ref(flag).load(std::memory_order_acquire) != ticket) {
      if (guesses.read_ahead()) continue;
      const auto waited = Clock::now() - start;
      if (waited > patience) return false;
      if (waited > kSpinTime) std::this_thread::yield();
    }
  }
  return true;
}

void ExpertQueue::compute(const ExpertShard& shard, const Step& step, int rows, Worker& worker,
                          ExpertGuesses& next) const {
  const bool has_started = starts_alone(shard, rows);
  if (!has_started) worker.share(rows, [&](int row) { receive(shard, mailbox_, row); });
  uint8_t* scratch = scratch_[worker.team()][worker.index()];
  for (int stage = has_started ? 1 : 0; stage < shard.op().stages(); ++stage) {
    const int tasks = shard.op().tasks(stage);
    if (tasks == 0) continue;
    worker.share(
        tasks, [&](int task) { shard.op().run(step, stage, task, scratch); }, [] {},
        [&] { return next.read_ahead(); });
  }
}

// In their order.
void ExpertQueue::add_shards(const Layer& layer, int row, int column) const {
  const Kernels& kernels = layer.front().output().kernels();
  const int width = layer.front().output().width();
  float* sum = &mailbox_.results[static_cast<size_t>(row) * width + column];
  for (const ExpertShard& shard : layer) {
    const auto apply = &shard == layer.data() ? kernels.scale : kernels.add_scaled;
    apply(shard.output().floats(row) + column, 1, std::min(kColumnsPerSum, width - column), sum);
  }
}

double ExpertQueue::take_busy_seconds() {
  const std::scoped_lock lock(serving_);
  return std::exchange(busy_, {}).count();
}

}  // namespace runtime
