#pragma once

#include <vector>

#include "ops/activations.h"
#include "ops/attention/rope.h"
#include "ops/recurrent/states.h"

namespace runtime {

// The weights of runtime.graph.ops.DeltaNet, for some of its value heads.
struct DeltaWeights {
  std::vector<int> key_heads;       // the one that each value head reads
  std::vector<float> convolution;   // [head][tap][query, key and value, each padded]
  std::vector<float> decay_scales;  // [head]
  std::vector<float> decay_biases;  // [head], or [head][key channel, padded]
  std::vector<float> norm;
  float eps;
  float decay_bound = 0;  // as in DecayRule
  bool sigmoid_gate = false;
};

// What dividing heads needs.
struct DeltaSplit {
  ActivationsPtr results;  // room for every head's padded values; null keeps heads whole
  int ops = 1;             // that share the team's workers in this phase
};

// A gated delta net, from its input projections to its gated, normalised heads.
//
// A task is one value head of one sequence. A head's state is its matrix and then the inputs that
// its convolution has yet to forget, those of the query and key included, so that tasks share
// nothing. Tokens are taken in turn: with the matrix in the first-level cache that costs about as
// many operations as the chunkwise form, and no result depends on where a step ends.
//
// With fewer heads than workers, a long sequence's tasks are runs of a head's value columns, which
// do not interact. A second stage then normalises, and saves the convolution's inputs.
class DeltaNet : public RecurrentOp {
 public:
  static size_t head_state_bytes(int key_width, int value_width, int decay_width, int taps);

  // `keyed` is the query and the key. `valued` is the value, the gate, the one logit of the
  // writing rate, and the decay's: one, or one for each of the key's channels.
  DeltaNet(std::vector<HeadPart> keyed, std::vector<HeadPart> valued, DeltaWeights weights,
           StateSlots slots, ActivationsPtr output, DeltaSplit split = {});

  int stages() const override { return 2; }
  size_t scratch_bytes() const override;
  void prepare(const Step& step, int workers) override;
  int tasks(int stage) const override { return tasks_[stage]; }
  void run(const Step& step, int stage, int task, uint8_t* scratch) override;
  Cost cost(const Step& step, int stage, int task) const override;

 private:
  static constexpr int kBlockTokens = 64;

  struct Job {
    Sequence sequence;
    int pieces;  // of each head
    int first_task[2];
  };

  // Some value columns of a head.
  struct Piece {
    int head;
    int column;
    int width;
  };

  int heads() const { return static_cast<int>(weights_.key_heads.size()); }
  int channels() const { return 2 * key_width_ + value_width_; }
  int input_width() const { return keyed_.width() + valued_.width(); }
  int decay_width() const { return by_channel_ ? 2 * key_width_ : 1; }
  size_t state_floats() const { return key_width_ * value_width_ + (taps_ - 1) * channels(); }
  size_t block_floats() const;
  void read(int row, int head, float* input) const;
  void recur(const Sequence& sequence, const Piece& piece, float* scratch) const;
  void run_block(const Piece& piece, const States::Block& block, float* matrix,
                 const float* upcoming, float* scratch) const;
  void finish(const Job& job, int head, int share, float* scratch) const;
  void write(int row, int head, float* result, float* gate) const;

  DeltaWeights weights_;
  HeadReader keyed_;
  HeadReader valued_;
  ActivationsPtr output_;
  DeltaSplit split_;
  int key_width_;    // with padding
  int value_width_;  // with padding
  int taps_;
  bool by_channel_;
  // The weights that make an RMS norm a unit length, and for queries also scale the scores.
  std::vector<float> key_norm_;
  std::vector<float> query_norm_;
  std::vector<Job> jobs_;
  int tasks_[2] = {};
};

}  // namespace runtime
