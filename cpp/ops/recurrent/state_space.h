#pragma once

#include <vector>

#include "ops/activations.h"
#include "ops/attention/rope.h"
#include "ops/recurrent/states.h"

namespace runtime {

// The weights of runtime.graph.ops.StateSpace, one of each for a head.
struct StateSpaceWeights {
  std::vector<float> decay_scales;
  std::vector<float> step_biases;
  std::vector<float> skips;
};

// Mamba-2's selective scan and its gate. A task is one head of one sequence, and takes its tokens
// in turn, so no result depends on where a step ends.
class StateSpace : public RecurrentOp {
 public:
  static size_t head_state_bytes(int key_width, int value_width);

  // `keyed` is the query and the key, of `groups` heads. `valued` is the value, the gate and the
  // one logit of the time step.
  StateSpace(std::vector<HeadPart> keyed, int groups, std::vector<HeadPart> valued,
             StateSpaceWeights weights, StateSlots slots, ActivationsPtr output);

  size_t scratch_bytes() const override;
  void prepare(const Step& step, int workers) override;
  int tasks(int /*stage*/) const override { return tasks_; }
  void run(const Step& step, int stage, int task, uint8_t* scratch) override;
  Cost cost(const Step& step, int stage, int task) const override;

 private:
  static constexpr int kBlockTokens = 16;  // their rows share the first-level cache with a strip

  int heads() const { return static_cast<int>(weights_.skips.size()); }
  int row_width() const { return keyed_.width() + valued_.width(); }
  size_t matrix_floats() const { return static_cast<size_t>(key_width_) * value_width_; }
  size_t block_floats() const { return size_t{kBlockTokens} * (row_width() + value_width_); }
  void run_block(int head, const States::Block& block, float* state, float* scratch) const;

  StateSpaceWeights weights_;
  int groups_;
  HeadReader keyed_;
  HeadReader valued_;
  ActivationsPtr output_;
  int key_width_;    // with padding
  int value_width_;  // with padding
  int tasks_ = 0;
};

}  // namespace runtime
