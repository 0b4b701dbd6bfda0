#include "support/rig.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "quant/format.h"

namespace runtime {

Rig::Rig(const Kernels& tier, const std::vector<int>& team_sizes, bool spin) : tier_(&tier) {
  std::vector<Pool::Team> teams(team_sizes.size());
  for (size_t team = 0; team < teams.size(); ++team) teams[team].resize(team_sizes[team]);
  pool_ = std::make_shared<Pool>(teams, spin);
}

ActivationsPtr Rig::rows(int capacity, int width, const std::vector<std::string_view>& formats,
                         RowSet row_set) const {
  std::vector<Encoding> encodings = {Encoding::kF32};
  for (const std::string_view format : formats) {
    const Encoding input = tier_->forms[find_format(format).form].input;
    if (std::ranges::count(encodings, input) == 0) encodings.push_back(input);
  }
  return std::make_shared<Activations>(*tier_, arena_, capacity, width, row_set, encodings);
}

ActivationsPtr Rig::holding(const Table& values,
                            const std::vector<std::string_view>& formats) const {
  auto target = rows(static_cast<int>(values.size()), static_cast<int>(values[0].size()), formats);
  write_rows(*target, values);
  return target;
}

std::unique_ptr<Program> Rig::program(std::vector<Phase> phases) const {
  return std::make_unique<Program>(pool_, std::vector(pool_->teams(), arena_), std::move(phases));
}

void Rig::run(const OpPtr& op, int tokens) const {
  program(in_turn({op}))->run(Step(one_sequence(tokens), {}));
}

std::vector<Phase> in_turn(const std::vector<OpPtr>& ops) {
  std::vector<Phase> phases(ops.size());
  for (size_t i = 0; i < ops.size(); ++i) phases[i].teams.emplace_back(1, ops[i]);
  return phases;
}

Batch one_sequence(int tokens, std::vector<int32_t> outputs) {
  std::vector<int32_t> counting(tokens);
  std::iota(counting.begin(), counting.end(), 0);
  return {counting, {0, tokens}, {0}, counting, std::move(outputs)};
}

void write_rows(const Activations& target, const Table& values, int first_row) {
  for (const Row& row : values) {
    target.store(first_row, 0, to_floats(row).data(), target.width());
    target.finish_row(first_row++);
  }
}

Table read_rows(const Activations& source, int count, int first_row) {
  Table values(count);
  for (Row& row : values) {
    const float* floats = source.floats(first_row++);
    row.assign(floats, floats + source.width());
  }
  return values;
}

}  // namespace runtime
