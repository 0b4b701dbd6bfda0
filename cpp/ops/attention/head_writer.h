#pragma once

#include <vector>

#include "ops/activations.h"

namespace runtime {

// What some families add to plain attention.
struct AttentionExtras {
  int window = 0;            // if set, a query sees only this many keys, its own included
  std::vector<float> sinks;  // for each head, a score that has no value
  // If set, the output is multiplied by the sigmoid of its columns from `gate_column`.
  ActivationsPtr gate;
  int gate_column = 0;
  // If set, RoPE turns each head of the output from `turned_from`, before the gate.
  ActivationsPtr cos_sin{};
  Pairing pairing = Pairing::kHalf;
  int turned_from = 0;
};

// Makes attention's output from each head's softmax.
class HeadWriter {
 public:
  static constexpr int kNoWindow = 1 << 30;  // the longest sequence
  static int softmax_width(int value_width) {
    return round_up(value_width, kValueStrip) + kSoftmaxTail;
  }

  HeadWriter(int heads, int width, ActivationsPtr output, AttentionExtras extras);

  int window() const { return extras_.window; }
  void check_rows(const Step& step) const;
  // Makes `count` softmaxes that have seen no key.
  void start(float* softmaxes, int count) const;
  // The most equal pieces of whole strips, a power of two, in which a head can be finished.
  int max_pieces() const;
  void finish(int row, int head, float* softmax, int piece = 0, int pieces = 1) const;

 private:
  int width_;
  ActivationsPtr output_;
  AttentionExtras extras_;
};

}  // namespace runtime
