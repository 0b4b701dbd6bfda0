// Builds small programs from ops, and moves rows in and out of them.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "ops/activations.h"
#include "program/program.h"
#include "support/numbers.h"

namespace runtime {

using OpPtr = std::shared_ptr<Op>;

class Rig {
 public:
  explicit Rig(const Kernels& tier, const std::vector<int>& team_sizes = {1}, bool spin = false);

  const Kernels& tier() const { return *tier_; }
  const std::shared_ptr<Arena>& arena() const { return arena_; }
  const std::shared_ptr<Pool>& pool() const { return pool_; }

  // Room for floats, and for the encodings that weights in these formats read.
  ActivationsPtr rows(int capacity, int width, const std::vector<std::string_view>& formats = {},
                      RowSet row_set = RowSet::kTokens) const;
  ActivationsPtr holding(const Table& values,
                         const std::vector<std::string_view>& formats = {}) const;

  std::unique_ptr<Program> program(std::vector<Phase> phases) const;
  // Runs one op on one sequence of this many tokens.
  void run(const OpPtr& op, int tokens) const;

 private:
  const Kernels* tier_;
  std::shared_ptr<Arena> arena_ = std::make_shared<Arena>();
  std::shared_ptr<Pool> pool_;
};

// Each op after the last, on one team.
std::vector<Phase> in_turn(const std::vector<OpPtr>& ops);

// Tokens 0, 1, 2 and so on, from position 0.
Batch one_sequence(int tokens, std::vector<int32_t> outputs = {});

void write_rows(const Activations& target, const Table& values, int first_row = 0);
Table read_rows(const Activations& source, int count, int first_row = 0);

}  // namespace runtime
