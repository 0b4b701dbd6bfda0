#include "ops/attention/head_writer.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "base/error.h"
#include "ops/attention/rope.h"

namespace runtime {

HeadWriter::HeadWriter(int heads, int width, ActivationsPtr output, AttentionExtras extras)
    : width_(width), output_(std::move(output)), extras_(std::move(extras)) {
  require(output_ && output_->width() == int64_t{heads} * width && output_->takes_pieces_of(width),
          "attention's output does not fit its heads");
  require(extras_.window >= 0, "the window is out of range");
  if (extras_.window == 0 || extras_.window > kNoWindow) extras_.window = kNoWindow;
  require(extras_.sinks.empty() || std::cmp_equal(extras_.sinks.size(), heads),
          "there must be a sink for each head");
  require(!extras_.gate || (extras_.gate->has(Encoding::kF32) && extras_.gate_column >= 0 &&
                            extras_.gate_column <= extras_.gate->width() - output_->width()),
          "the gate does not cover attention's output");
  check_rope(extras_.cos_sin, extras_.turned_from, width);
}

void HeadWriter::check_rows(const Step& step) const {
  for (const Activations* rows : {output_.get(), extras_.gate.get(), extras_.cos_sin.get()})
    require(!rows || rows->rows_in(step) == step.rows(), "attention needs every token's row");
}

void HeadWriter::start(float* softmaxes, int count) const {
  const ptrdiff_t stride = softmax_width(width_);
  std::fill_n(softmaxes, count * stride, 0.0F);
  for (ptrdiff_t i = 1; i <= count; ++i) softmaxes[i * stride - kSoftmaxTail] = kNoScore;
}

int HeadWriter::max_pieces() const {
  const int turned = extras_.cos_sin ? extras_.cos_sin->width() / 2 : 1;
  const auto divides_into = [&](int pieces) {
    const int width = width_ / pieces;
    return width_ % (pieces * kValueStrip) == 0 && extras_.turned_from % width + turned <= width;
  };
  int pieces = 1;
  while (divides_into(2 * pieces)) pieces *= 2;
  return pieces;
}

void HeadWriter::finish(int row, int head, float* softmax, int piece, int pieces) const {
  const Kernels& kernels = output_->kernels();
  const int width = width_ / pieces;
  const int column = head * width_ + piece * width;
  const float* tail = softmax + softmax_width(width) - kSoftmaxTail;
  float total = tail[1];
  if (!extras_.sinks.empty())
    total += std::exp2(extras_.sinks[head] * std::numbers::log2e_v<float> - tail[0]);
  kernels.scale(softmax, 1 / total, width, softmax);
  if (const auto& table = extras_.cos_sin; table && extras_.turned_from / width == piece) {
    kernels.rotate(softmax + extras_.turned_from % width, table->floats(row), table->width() / 2,
                   extras_.pairing);
  }
  if (const auto& gate = extras_.gate)
    kernels.sigmoid_multiply(softmax, gate->floats(row) + extras_.gate_column + column, width);
  output_->store(row, column, softmax, width);
}

}  // namespace runtime
