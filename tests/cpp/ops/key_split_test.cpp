#include <algorithm>
#include <numeric>

#include "ops/attention/attention.h"
#include "ops/sparse/sparse_attention.h"
#include "support/rig.h"
#include "support/tiers.h"
#include "support/weights.h"

namespace runtime {
namespace {

constexpr int kWidth = 128;
constexpr int kPages = 16;  // which a long sequence repeats in no order
constexpr int kMaxRows = 16;
constexpr int kTurned = 32;

struct Shape {
  int heads;  // on each team
  int teams = 1;
  int workers = 1;
  int window = 0;
  bool gathers = false;  // each token its own rows, as sparse attention does
  int turned_from = -1;  // if set, the results are turned, and have sinks and a gate
};

// Latent attention on several teams, whose workers are played in turn by one thread.
class Teams {
 public:
  Teams(const Kernels& tier, const Shape& shape) : rig_(tier), shape_(shape) {
    Random random;
    const auto cache = std::make_shared<Cache>(rig_.arena(), CacheType::kI16, kPages, 1, kWidth);
    const Table latents = random.table(kPages * kPageTokens, kWidth);
    rig_.run(std::make_shared<CacheWrite>(std::vector{heads_of(rig_.holding(latents))}, cache),
             kPages * kPageTokens);
    AttentionExtras extras;
    extras.window = shape.window;
    if (shape.turned_from >= 0) {
      extras.sinks.assign(shape.heads, 2);
      extras.gate = rig_.holding(random.table(kMaxRows, shape.heads * kWidth));
      extras.cos_sin = rig_.holding(random.table(kMaxRows, 2 * kTurned));
      extras.turned_from = shape.turned_from;
    }
    for (int team = 0; team < shape.teams; ++team) {
      outputs_.push_back(rig_.rows(kMaxRows, shape.heads * kWidth));
      const std::vector query{heads_of(rig_.holding(random.table(kMaxRows, shape.heads * kWidth)))};
      const auto keys = std::make_shared<CachedKeys>(tier, cache, kWidth, 0, kWidth);
      const auto partials = rig_.rows(shape.workers * Attention::kPartialsPerWorker,
                                      HeadWriter::softmax_width(kWidth));
      if (shape.gathers) {
        ops_.emplace_back(new SparseAttention(query, shape.heads, 1, {keys, keys}, nullptr, {}, 0,
                                              partials, outputs_.back(), extras, 1));
      } else {
        ops_.emplace_back(
            new Attention(query, shape.heads, 1, keys, {}, partials, outputs_.back(), extras, 1));
      }
    }
  }

  void introduce() {
    std::vector<Op*> twins;
    twins.reserve(ops_.size());
    for (const OpPtr& op : ops_) twins.push_back(op.get());
    for (int team = 0; team < shape_.teams; ++team) ops_[team]->introduce(twins, team);
  }

  Table run(const Step& step, int workers) {
    const auto scratch = aligned_bytes(ops_[0]->scratch_bytes());
    for (const OpPtr& op : ops_) op->prepare(step, workers);
    for (int stage = 0; stage < 2; ++stage) {
      for (const OpPtr& op : ops_) {
        for (int task = op->tasks(stage); task-- > 0;) op->run(step, stage, task, scratch.get());
      }
    }
    Table results;
    for (const ActivationsPtr& output : outputs_) {
      for (const Row& row : read_rows(*output, step.rows())) results.push_back(row);
      write_rows(*output, Table(kMaxRows, Row(output->width())));
    }
    return results;
  }

  Op& op(int team) { return *ops_[team]; }

 private:
  static HeadPart heads_of(const ActivationsPtr& rows) {
    return {rows, 0, kWidth, kWidth, nullptr, Pairing::kHalf};
  }

  Rig rig_;
  Shape shape_;
  std::vector<ActivationsPtr> outputs_;
  std::vector<OpPtr> ops_;
};

Batch batch_at(const std::vector<int32_t>& depths, int rows) {
  Random random;
  Batch batch;
  batch.past = depths;
  batch.tokens.resize(depths.size() * rows);
  for (int i = 0; i <= std::ssize(depths); ++i) batch.offsets.push_back(i * rows);
  batch.pages.resize(depths.size() * ceil_div(std::ranges::max(depths) + rows, kPageTokens));
  for (int32_t& page : batch.pages) page = random.below(kPages);
  return batch;
}

SUITE_ON_EVERY_TIER(KeySplitTest);

TEST_P(KeySplitTest, NoCutChangesABit) {
  for (const int window : {0, 700}) {
    Teams teams(tier(), {.heads = 7, .workers = 64, .window = window});
    for (const Batch& batch : {batch_at({2048}, 1), batch_at({1470}, 4), batch_at({5, 1343}, 2)}) {
      const Step step(batch, {});
      const Table whole = teams.run(step, 1);
      for (const int workers : {5, 16, 64}) {
        EXPECT_EQ(teams.run(step, workers), whole) << workers;
        // Workers that are fewer than the queries may do best to divide only those.
        EXPECT_TRUE(workers < 7 * step.rows() || teams.op(0).tasks(1) > 0) << workers;
      }
    }
  }
}

// Tiles of many queries pack their pages, and those of few use the rows where they lie.
TEST_P(KeySplitTest, PackingChangesNoBit) {
  for (const bool gathers : {false, true}) {
    Teams teams(tier(), {.heads = 64, .workers = 64, .window = 150, .gathers = gathers});
    for (const int depth : {0, 17, 64, 300}) {
      const Step step(batch_at({depth}, 1), {});
      const Table packed = teams.run(step, 1);
      for (const int workers : {7, 8, 10, 11, 13, 16, 22, 32, 64})
        EXPECT_EQ(teams.run(step, workers), packed) << depth << ", " << workers;
    }
  }
}

TEST_P(KeySplitTest, TheMergeTakesAShortLastRunAndChangesNoBit) {
  for (const Shape& shape : {Shape{.heads = 32, .workers = 32}, Shape{4, 4, 8}}) {
    Teams teams(tier(), shape);
    const Step step(batch_at({8192}, 2), {});
    const Table whole = teams.run(step, 1);
    teams.introduce();
    EXPECT_EQ(teams.run(step, shape.workers), whole);
    EXPECT_EQ(teams.op(0).meets(0), shape.teams > 1);
    ASSERT_GT(teams.op(0).tasks(1), 0);
    EXPECT_GT(teams.op(0).cost(step, 1, 0).int16_macs, 0);
  }
}

TEST_P(KeySplitTest, SpareWorkersMergeColumnsApartUnlessRopeJoinsThem) {
  for (const auto& [turned_from, pieces] : {std::pair{0, 2}, {96, 2}, {48, 1}}) {
    Teams teams(tier(), {.heads = 3, .workers = 16, .turned_from = turned_from});
    const Step step(batch_at({2048}, 1), {});
    const Table whole = teams.run(step, 1);
    EXPECT_EQ(teams.run(step, 16), whole) << turned_from;
    EXPECT_EQ(teams.op(0).tasks(1), 3 * pieces);
  }
}

TEST_P(KeySplitTest, TeamsPoolLongContextsAndChangeNoBit) {
  Teams teams(tier(), {.heads = 3, .teams = 3, .workers = 8});
  const Step step(batch_at({70, 8111, 6500}, 2), {});
  const Table apart = teams.run(step, 8);
  const auto bytes_read = [&] {
    Cost total;
    for (int task = 0; task < teams.op(1).tasks(0); ++task)
      total += teams.op(1).cost(step, 0, task);
    return total.memory_bytes;
  };
  const double all_pages = bytes_read();
  EXPECT_FALSE(teams.op(1).meets(0));

  teams.introduce();
  EXPECT_EQ(teams.run(step, 8), apart);
  EXPECT_TRUE(teams.op(1).meets(0) && teams.op(1).meets(1));
  EXPECT_LT(bytes_read(), all_pages / 2);

  teams.run(Step(batch_at({70}, 1), {}), 8);
  EXPECT_FALSE(teams.op(1).meets(0) || teams.op(1).meets(1));
}

TEST_P(KeySplitTest, TeamsPoolGatheredRowsAndChangeNoBit) {
  for (const Batch& batch : {batch_at({1100}, 1), batch_at({3, 500}, 8)}) {
    Teams teams(tier(), {.heads = 3, .teams = 3, .workers = 2, .window = 150, .gathers = true});
    const Step step(batch, {});
    const Table apart = teams.run(step, 1);
    teams.introduce();
    EXPECT_EQ(teams.run(step, 2), apart);
    for (int team = 0; team < 3; ++team)
      EXPECT_TRUE(teams.op(team).meets(0) && teams.op(team).tasks(0) > 0);
  }
}

TEST(KeySplitPropertyTest, NoShapeOrBatchMakesTheCutMatter) {
  Random random;
  for (int trial = 0; trial < 60; ++trial) {
    const bool gathers = random.below(2) == 0;
    const Shape shape{.heads = 1 + random.below(20),
                      .teams = 1 + random.below(4),
                      .workers = 1 + random.below(32),
                      .window = gathers || random.below(3) == 0 ? 1 + random.below(900) : 0,
                      .gathers = gathers,
                      .turned_from = random.below(2) == 0 ? -1 : 96};
    std::vector<int32_t> depths(1 + random.below(3));
    for (int32_t& depth : depths) depth = (32 << random.below(8)) - 3 + random.below(70);
    const Step step(batch_at(depths, 1 + random.below(4)), {});
    Teams teams(*tested_tiers().back(), shape);
    const Table whole = teams.run(step, 1);
    teams.introduce();
    ASSERT_TRUE(teams.run(step, shape.workers) == whole) << "trial " << trial;
  }
}

// A task with half of the queries would wait for memory as long as one with all.
TEST(KeySplitBalanceTest, AFewWorkersReadEachPageOnceForAFewQueries) {
  for (const int heads : {2, 4}) {
    Teams teams(*tested_tiers().back(), {.heads = heads, .workers = 4});
    for (const int workers : {2, 4}) {
      const Step step(batch_at({30000}, 1), {});
      Op& op = teams.op(0);
      op.prepare(step, workers);
      EXPECT_GE(op.tasks(0), workers);
      for (int task = 0; task < op.tasks(0); ++task)
        EXPECT_EQ(op.cost(step, 0, task).shared_bytes, 0) << heads << ", " << workers;
    }
  }
}

TEST(KeySplitBalanceTest, FewRowsOccupyManyWorkers) {
  for (const int count : {2, 8}) {
    const int workers = 128 / count;
    Teams teams(*tested_tiers().back(), {.heads = workers, .teams = count, .workers = workers});
    teams.introduce();
    for (const int depth : {4096, 5000, 30000, 100000}) {
      for (const Batch& batch : {batch_at({depth}, 1), batch_at({depth}, 2), batch_at({depth}, 8),
                                 batch_at(std::vector(8, depth), 1)}) {
        const Step step(batch, {});
        double total = 0;
        double longest = 0;
        for (int team = 0; team < count; ++team) {
          Op& op = teams.op(team);
          op.prepare(step, workers);
          std::vector<double> busy(workers);
          for (int task = 0; task < op.tasks(0); ++task)
            *std::ranges::min_element(busy) += op.cost(step, 0, task).int16_macs;
          total += std::accumulate(busy.begin(), busy.end(), 0.0);
          longest = std::max(longest, std::ranges::max(busy));
        }
        EXPECT_GT(total / (128 * longest), 0.75) << count << " teams, depth " << depth;
      }
    }
  }
}

}  // namespace
}  // namespace runtime
