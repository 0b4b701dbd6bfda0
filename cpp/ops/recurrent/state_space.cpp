#include "ops/recurrent/state_space.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/softplus.h"

namespace runtime {

size_t StateSpace::head_state_bytes(int key_width, int value_width) {
  const size_t keys = padded(key_width);
  const size_t values = padded(value_width);
  return States::part_bytes(keys * values, 2 * (keys + values) + padded(1));
}

StateSpace::StateSpace(std::vector<HeadPart> keyed, int groups, std::vector<HeadPart> valued,
                       StateSpaceWeights weights, StateSlots slots, ActivationsPtr output)
    : RecurrentOp(std::move(slots)),
      weights_(std::move(weights)),
      groups_(groups),
      keyed_(keyed, groups),
      valued_(valued, heads()),
      output_(std::move(output)),
      key_width_(keyed_.first_part_width()),
      value_width_(valued_.first_part_width()) {
  require(keyed.size() == 2 && keyed[0].width == keyed[1].width && valued.size() == 3 &&
              valued[0].width == valued[1].width && valued[2].width == 1 && heads() % groups == 0 &&
              std::max(key_width_, value_width_) <= (1 << 12),
          "a state space's inputs do not fit each other");
  require(std::cmp_equal(weights_.decay_scales.size(), heads()) &&
              std::cmp_equal(weights_.step_biases.size(), heads()),
          "a state space's weights do not fit its heads");
  require(output_ && output_->width() == heads() * valued[0].width &&
              output_->takes_pieces_of(valued[0].width),
          "a state space's output does not fit its heads");
  allocate_states(heads(), matrix_floats(), row_width());
}

// The inputs, the results and the strip that guesses run on.
size_t StateSpace::scratch_bytes() const {
  return sizeof(float) * (block_floats() + size_t{kStateStrip} * key_width_);
}

void StateSpace::prepare(const Step& step, int /*workers*/) {
  keyed_.check_rows(step);
  valued_.check_rows(step);
  require(output_->rows_in(step) == step.rows(), "a state space needs every token's row");
  states().check(step);
  tasks_ = static_cast<int>(step.sequences().size()) * heads();
}

void StateSpace::run(const Step& step, int /*stage*/, int task, uint8_t* scratch) {
  const Sequence& sequence = step.sequences()[task / heads()];
  const int head = task % heads();
  float* state = states().resume(sequence, head);
  auto* inputs = reinterpret_cast<float*>(scratch);
  const auto read = [&](int row, float* input) {
    keyed_.read(row, head / (heads() / groups_), input);
    valued_.read(row, head, input + keyed_.width());
  };
  const auto advance = [&](const States::Block& block) { run_block(head, block, state, inputs); };
  states().take(sequence, head, inputs, kBlockTokens, read, advance);
  states().seal(sequence, head);
}

void StateSpace::run_block(int head, const States::Block& block, float* state,
                           float* scratch) const {
  const int count = block.count();
  const Kernels& kernels = output_->kernels();
  const auto row = [&](ptrdiff_t token) { return scratch + token * row_width(); };
  const auto value = [&](int token) { return row(token) + keyed_.width(); };
  std::array<float, kBlockTokens> steps{};
  std::array<float, kBlockTokens> decays{};
  for (int token = 0; token < count; ++token) {
    steps[token] = softplus(value(token)[ptrdiff_t{2} * value_width_] + weights_.step_biases[head]);
    decays[token] = std::exp(std::max(steps[token] * weights_.decay_scales[head], kMinLogDecay));
  }
  float* results = row(kBlockTokens);
  kernels.selective_scan({scratch,
                          row_width(),
                          decays.data(),
                          steps.data(),
                          weights_.skips[head],
                          count,
                          key_width_,
                          value_width_,
                          state,
                          results,
                          {block.replayed, block.drafted, scratch + block_floats()}});
  const int width = output_->width() / heads();
  for (int token = block.replayed; token < count; ++token) {
    float* gate = value(token) + value_width_;
    kernels.silu_multiply(gate, results + ptrdiff_t{token} * value_width_, width);
    output_->store(block.row(token), head * width, gate, width);
  }
}

Cost StateSpace::cost(const Step& step, int /*stage*/, int task) const {
  const Cost token = Cost::of_floats(row_width()) + output_->store_cost(value_width_) +
                     Cost{.float_macs = 3.0 * key_width_ * value_width_};
  const int length = step.sequences()[task / heads()].length;
  return token * length +
         Cost{.memory_bytes = static_cast<double>(sizeof(float) * matrix_floats())};
}

}  // namespace runtime
