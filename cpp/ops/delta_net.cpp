#include "ops/delta_net.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "base/error.h"

namespace runtime {
namespace {

constexpr float kLengthEps = 1e-6F;  // fixed in the authors' code
constexpr float kMinLogDecay = -60;

int key_head_count(const std::vector<int>& key_heads) {
  require(!key_heads.empty() && key_heads.size() <= (1 << 12) && std::ranges::min(key_heads) >= 0 &&
              std::ranges::max(key_heads) < (1 << 12),
          "a delta net's heads are out of range");
  return std::ranges::max(key_heads) + 1;
}

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

}  // namespace

size_t DeltaNet::head_state_bytes(int key_width, int value_width, int taps) {
  const size_t keys = padded(key_width);
  const size_t values = padded(value_width);
  return sizeof(float) * (keys * values + (taps - 1) * (2 * keys + values));
}

DeltaNet::DeltaNet(std::vector<HeadPart> keyed, std::vector<HeadPart> valued, DeltaWeights weights,
                   StateSlots slots, ActivationsPtr output)
    : weights_(std::move(weights)),
      keyed_(keyed, key_head_count(weights_.key_heads)),
      valued_(valued, heads()),
      slots_(std::move(slots)),
      output_(std::move(output)),
      key_width_(keyed_.first_part_width()),
      value_width_(valued_.first_part_width()) {
  require(keyed.size() == 2 && keyed[0].width == keyed[1].width && valued.size() == 4 &&
              valued[0].width == valued[1].width && valued[2].width == 1 && valued[3].width == 1 &&
              std::max(key_width_, value_width_) <= (1 << 12),
          "a delta net's inputs do not fit each other");
  const size_t tap_size = static_cast<size_t>(heads()) * channels();
  taps_ = static_cast<int>(weights_.convolution.size() / tap_size);
  require(taps_ > 0 && taps_ <= kBlockTokens && taps_ * tap_size == weights_.convolution.size() &&
              std::cmp_equal(weights_.decay_scales.size(), heads()) &&
              std::cmp_equal(weights_.decay_biases.size(), heads()) &&
              std::cmp_equal(weights_.norm.size(), valued[0].width),
          "a delta net's weights do not fit its heads");
  require(output_ && output_->width() == heads() * valued[0].width &&
              output_->takes_pieces_of(valued[0].width),
          "a delta net's output does not fit its heads");
  require(slots_.arena && slots_.count > 0 && slots_.count <= (1 << 12),
          "the number of states is out of range");

  const auto width = static_cast<float>(keyed[0].width);
  key_norm_.assign(keyed[0].width, 1 / std::sqrt(width));
  query_norm_.assign(keyed[0].width, 1 / width);
  state_bytes_ = head_state_bytes(key_width_, value_width_, taps_);
  states_ = slots_.arena->allocate(state_bytes_ * heads() * slots_.count);
}

// The inputs after those remembered, the convolved rows, and the results.
size_t DeltaNet::scratch_bytes() const {
  return sizeof(float) *
         ((taps_ - 1 + kBlockTokens) * input_width() + kBlockTokens * (channels() + value_width_));
}

void DeltaNet::prepare(const Step& step, int /*workers*/) {
  keyed_.check_rows(step);
  valued_.check_rows(step);
  require(output_->rows_in(step) == step.rows(), "a delta net needs every token's row");
  require(step.highest_state() < slots_.count, "a state is out of range");
  tasks_ = static_cast<int>(step.sequences().size()) * heads();
}

float* DeltaNet::state_of(int slot, int head) const {
  return reinterpret_cast<float*>(states_ + state_bytes_ * (slot * heads() + head));
}

void DeltaNet::run(const Step& step, int /*stage*/, int task, uint8_t* scratch) {
  const Sequence& sequence = step.sequences()[task / heads()];
  const int head = task % heads();
  float* state = state_of(sequence.target_state, head);
  if (sequence.past == 0) {
    std::fill_n(state, state_bytes_ / sizeof(float), 0.0F);
  } else if (sequence.source_state != sequence.target_state) {
    std::copy_n(state_of(sequence.source_state, head), state_bytes_ / sizeof(float), state);
  }

  auto* inputs = reinterpret_cast<float*>(scratch);
  float* remembered = state + key_width_ * value_width_;
  for (int done = 0; done < sequence.length; done += kBlockTokens) {
    const int count = std::min(kBlockTokens, sequence.length - done);
    for (int i = 0; i < taps_ - 1; ++i)
      std::copy_n(remembered + i * channels(), channels(), inputs + i * input_width());
    run_block(head, sequence.first_row + done, count, state, inputs);
    for (int i = 0; i < taps_ - 1; ++i)
      std::copy_n(inputs + (count + i) * input_width(), channels(), remembered + i * channels());
  }
}

void DeltaNet::run_block(int head, int first_row, int count, float* matrix, float* scratch) const {
  const Kernels& kernels = output_->kernels();
  const auto input = [&](int token) { return scratch + (taps_ - 1 + token) * input_width(); };
  float* mixed = input(kBlockTokens);
  float* results = mixed + kBlockTokens * channels();
  for (int token = 0; token < count; ++token) {
    keyed_.read(first_row + token, weights_.key_heads[head], input(token));
    valued_.read(first_row + token, head, input(token) + keyed_.width());
  }

  const int keys = static_cast<int>(key_norm_.size());
  std::array<float, kBlockTokens> rates{};
  std::array<float, kBlockTokens> decays{};
  for (int token = 0; token < count; ++token) {
    float* query = mixed + token * channels();
    float* key = query + key_width_;
    kernels.convolve(input(token + 1 - taps_), input_width(),
                     &weights_.convolution[static_cast<size_t>(head) * taps_ * channels()], taps_,
                     channels(), query);
    kernels.rms_norm(query, query_norm_.data(), kLengthEps / keys, keys, query);
    kernels.rms_norm(key, key_norm_.data(), kLengthEps / keys, keys, key);

    const float* logits = input(token) + channels() + value_width_;
    const float step = softplus(logits[padded(1)] + weights_.decay_biases[head]);
    rates[token] = 1 / (1 + std::exp(-logits[0]));
    // Never subnormal, which is slow.
    decays[token] = std::exp(std::max(step * weights_.decay_scales[head], kMinLogDecay));
  }
  kernels.delta_rule(
      {mixed, decays.data(), rates.data(), count, key_width_, value_width_, matrix, results});

  const int values = static_cast<int>(weights_.norm.size());
  for (int token = 0; token < count; ++token) {
    float* result = results + token * value_width_;
    float* gate = input(token) + channels();
    kernels.rms_norm(result, weights_.norm.data(), weights_.eps, values, result);
    kernels.silu_multiply(gate, result, values);
    output_->store(first_row + token, head * values, gate, values);
  }
}

}  // namespace runtime
