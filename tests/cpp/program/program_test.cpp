#include "program/program.h"

#include <cmath>
#include <numeric>
#include <stdexcept>

#include "loading/pack.h"
#include "ops/combine.h"
#include "ops/embed.h"
#include "ops/feed_forward/gated.h"
#include "ops/linear/linear.h"
#include "support/rig.h"
#include "support/tiers.h"
#include "support/weights.h"

namespace runtime {
namespace {

// Embedding, residual MLP blocks and an output head, with a shard of each on every team. The
// blocks take turns with two partial sums, so a team that ran ahead would spoil another's input.
// Teams divide the rows of a long step's merges, and gather them.
class ShardedModel {
 public:
  static constexpr int kWidth = 40;
  static constexpr int kShardVocabulary = 32;
  static constexpr int kBlocks = 3;
  static constexpr int kChunk = 19;
  static constexpr float kEps = 1e-5;

  ShardedModel(const Kernels& tier, const std::vector<int>& team_sizes, bool spin = false)
      : rig_(tier, team_sizes, spin), shards_(team_sizes.size()) {
    Random random;
    norm_ = random.row(kWidth / 2);
    int inner = 10;
    for (Shard& shard : shards_) {
      inner += 23;
      shard = {random_weights("F32", {1, kShardVocabulary, kWidth, 0}, random),
               random_weights("F32", {1, inner, kWidth, 0}, random),
               random_weights("F32", {1, inner, kWidth, 0}, random),
               random_weights("F32", {1, kWidth, inner, 0}, random),
               {rig_.rows(kChunk, kWidth), rig_.rows(kChunk, kWidth)},
               rig_.rows(kChunk, kWidth),
               rig_.rows(kChunk, kWidth)};
    }
    std::vector<Phase> phases;
    for (size_t team = 0; team < shards_.size(); ++team) {
      const std::vector<OpPtr> ops = ops_of(team);
      phases.resize(ops.size());
      for (size_t i = 0; i < ops.size(); ++i) {
        phases[i].teams.emplace_back(1, ops[i]);
        const Op* op = ops[i].get();
        if (i > 1 && (dynamic_cast<const Combine*>(op) != nullptr ||
                      dynamic_cast<const Gather*>(op) != nullptr))
          phases[i].meeting = static_cast<int>(shards_.size());
      }
    }
    program_ = rig_.program(phases);
  }

  int vocabulary() const { return kShardVocabulary * static_cast<int>(shards_.size()); }

  Table run(const std::vector<int32_t>& tokens, const std::vector<int32_t>& outputs) {
    Batch batch = one_sequence(tokens.size(), outputs);
    batch.tokens = tokens;
    std::vector<float> logits(outputs.size() * vocabulary(), NAN);
    program_->run(Step(batch, {logits.data(), vocabulary()}));
    Table rows;
    for (auto row = logits.begin(); row != logits.end(); row += vocabulary()) {
      rows.emplace_back(row, row + vocabulary());
    }
    return rows;
  }

  Row expected(int token) const {
    Row x = shards_[token / kShardVocabulary].table.values[0][token % kShardVocabulary];
    for (int block = 0; block < kBlocks; ++block) {
      const Row input = normed(x);
      for (const Shard& shard : shards_) {
        const Row hidden =
            gated(times(shard.gate.values[0], input), times(shard.up.values[0], input));
        x = plus(x, times(shard.down.values[0], hidden), 0.25);
      }
    }
    Row logits;
    for (const Shard& shard : shards_)
      logits = joined(logits, times(shard.table.values[0], normed(x)));
    return plus({}, logits, 0.5);
  }

 private:
  struct Shard {
    Weights table, gate, up, down;
    ActivationsPtr partials[2];
    ActivationsPtr input, residual;
  };

  Row normed(const Row& x) const {
    return joined(rms_normed(part_of(x, 0, kWidth / 2), norm_, kEps),
                  rms_normed(part_of(x, kWidth / 2, kWidth / 2), norm_, kEps));
  }

  std::vector<OpPtr> ops_of(size_t team) const {
    const Shard& own = shards_[team];
    const auto& residual = own.residual;
    const auto& input = own.input;
    const auto hidden = rig_.rows(kChunk, own.gate.matrix->rows());
    const auto picked = rig_.rows(kChunk, kWidth, {}, RowSet::kOutputs);
    const Norm norm{to_floats(norm_), kEps};
    std::vector<MatrixPtr> tables;
    std::vector<Term> terms[2] = {{{residual, 1}}, {{residual, 1}}};
    std::vector<ActivationsPtr> inputs, residuals;
    for (const Shard& shard : shards_) {
      tables.push_back(shard.table.matrix);
      inputs.push_back(shard.input);
      residuals.push_back(shard.residual);
      for (int turn = 0; turn < 2; ++turn) terms[turn].push_back({shard.partials[turn], 0.25});
    }
    const RowShare share{static_cast<int>(team), static_cast<int>(shards_.size())};

    std::vector<OpPtr> ops;
    const auto add = [&](Op* op) { ops.emplace_back(op); };
    add(new Embed(tables, residual));
    add(new Combine({terms[0][0]}, nullptr, norm, input));
    for (int block = 0; block < kBlocks; ++block) {
      if (block > 0) {
        add(new Combine(terms[(block - 1) % 2], residual, norm, input, share));
        add(new Gather(inputs, share.index));
      }
      add(new GatedActivation(input, own.gate.matrix, {}, own.up.matrix, {}, hidden));
      add(new Linear(hidden, own.down.matrix, {}, own.partials[block % 2]));
    }
    add(new Gather(residuals, share.index));
    add(new Combine(terms[(kBlocks - 1) % 2], nullptr, norm, picked));
    add(new Linear(picked, own.table.matrix, {}, static_cast<int>(team) * kShardVocabulary, 0.5));
    return ops;
  }

  Rig rig_;
  Row norm_;
  std::vector<Shard> shards_;
  std::unique_ptr<Program> program_;
};

SUITE_ON_EVERY_TIER(ProgramTest);

TEST_P(ProgramTest, TeamsMergeTheirPartialSums) {
  for (const std::vector<int>& sizes : {std::vector{1}, {2, 1}, {1, 2, 1}, {1, 1, 1, 2}}) {
    ShardedModel model(tier(), sizes);
    const int last = model.vocabulary() - 1;
    const std::vector<int32_t> tokens = {0, last, 5, last / 2, 31, last / 2 + 1, 7, 7, 16};
    const std::vector<int32_t> outputs = {8, 1, 3, 5, 1};
    Table expected;
    for (const int32_t row : outputs) expected.push_back(model.expected(tokens[row]));

    const Table first = model.run(tokens, outputs);
    EXPECT_LE(worst_error(first, expected), ShardedModel::kBlocks * product_noise(tier(), "F32"));
    for (int repeat = 0; repeat < 5; ++repeat) {
      EXPECT_TRUE(model.run({1, 2, 3}, {}).empty());
      EXPECT_EQ(worst_error(model.run(tokens, outputs), first), 0);
    }
  }
}

// Under ThreadSanitizer this covers every way in which workers wait for each other.
TEST(ManyWorkersTest, SixtyFourGiveTheBitsOfOneForEachTeam) {
  const Kernels& tier = *tested_tiers().back();
  for (const int teams : {1, 2, 8}) {
    ShardedModel few(tier, std::vector(teams, 1));
    ShardedModel many(tier, std::vector(teams, 64 / teams));
    for (const int rows : {1, 3, ShardedModel::kChunk}) {
      std::vector<int32_t> tokens(rows);
      std::iota(tokens.begin(), tokens.end(), 0);
      EXPECT_EQ(worst_error(many.run(tokens, tokens), few.run(tokens, tokens)), 0);
    }
    EXPECT_THROW(many.run({-1}, {0}), std::invalid_argument);
  }
}

// Only workers that spin fetch weights while they wait.
TEST(ManyWorkersTest, FetchingAheadChangesNoBit) {
  const std::vector<int32_t> tokens = {3, 40, 7, 7, 63, 0, 21, 9, 12};
  const Kernels& tier = select_kernels("");
  EXPECT_EQ(ShardedModel(tier, {3, 2}, true).run(tokens, {0, 8}),
            ShardedModel(tier, {1, 1}).run(tokens, {0, 8}));
}

TEST_P(ProgramTest, ARefusedStepLeavesTheProgramUsable) {
  ShardedModel model(tier(), {2, 1});
  const Table before = model.run({3}, {0});
  EXPECT_THROW(model.run({model.vocabulary()}, {0}), std::invalid_argument);
  EXPECT_THROW(model.run({-1}, {0}), std::invalid_argument);
  EXPECT_THROW(model.run({3}, {1}), std::invalid_argument);
  EXPECT_THROW(model.run(std::vector(ShardedModel::kChunk + 1, 3), {0}), std::invalid_argument);
  EXPECT_THROW(model.run({3}, std::vector(ShardedModel::kChunk + 1, 0)), std::invalid_argument);
  EXPECT_EQ(worst_error(model.run({3}, {0}), before), 0);
}

TEST(LoadTest, PacksPiecesOfAStack) {
  const Format& format = find_format("Q6_K");
  const MatrixShape shape{3, 37, 256, 0};
  Random random;
  const Bytes source = random_source(format, shape, random);
  const auto target = allocate_matrix(std::make_shared<Arena>(), format, shape, nullptr);
  const auto piece = [&](int matrix, int row, int count, int rows) {
    const ptrdiff_t stride = format.source_bytes;
    const uint8_t* data = &source[(matrix * shape.rows + row) * stride];
    return Load{
        matrix, row, count, rows, data, shape.rows * stride, stride, target->source_row_bytes()};
  };
  for (const Load& load : {piece(0, 0, 2, 37), piece(2, 16, 1, 21), piece(2, 0, 1, 16)})
    pack(*target, load);

  const Kernels& tier = *tested_tiers().back();
  const auto whole = packed(format, shape, source);
  for (int i = 0; i < shape.count; ++i) {
    EXPECT_EQ(worst_error(dequantized(tier, *target, i), dequantized(tier, *whole, i)), 0);
  }
  for (const Load& bad :
       {piece(2, 0, 2, 16), piece(0, 8, 1, 16), piece(0, 0, 1, 20), piece(0, 32, 1, 16)}) {
    EXPECT_THROW(pack(*target, bad), std::invalid_argument);
  }
}

}  // namespace
}  // namespace runtime
