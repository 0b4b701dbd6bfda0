#include "ops/recurrent/delta_net.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <utility>

#include "base/error.h"
#include "base/softplus.h"

namespace runtime {
namespace {

constexpr float kLengthEps = 1e-6F;  // fixed in the authors' code

int key_head_count(const std::vector<int>& key_heads) {
  require(!key_heads.empty() && key_heads.size() <= (1 << 12) && std::ranges::min(key_heads) >= 0 &&
              std::ranges::max(key_heads) < (1 << 12),
          "a delta net's heads are out of range");
  return std::ranges::max(key_heads) + 1;
}

float decay_of(float logit, DecayRule rule) {
  const float logarithm = rule.bound < 0 ? rule.bound / (1 + std::exp(rule.scale * logit))
                                         : softplus(logit) * rule.scale;
  return std::exp(std::max(logarithm, kMinLogDecay));
}

}  // namespace

size_t DeltaNet::head_state_bytes(int key_width, int value_width, int decay_width, int taps) {
  const size_t keys = padded(key_width);
  const size_t values = padded(value_width);
  return States::part_bytes(keys * values + (taps - 1) * (2 * keys + values),
                            2 * (keys + values) + padded(1) + padded(decay_width));
}

DeltaNet::DeltaNet(std::vector<HeadPart> keyed, std::vector<HeadPart> valued, DeltaWeights weights,
                   StateSlots slots, ActivationsPtr output, DeltaSplit split)
    : RecurrentOp(std::move(slots)),
      weights_(std::move(weights)),
      keyed_(keyed, key_head_count(weights_.key_heads)),
      valued_(valued, heads()),
      output_(std::move(output)),
      split_(std::move(split)),
      key_width_(keyed_.first_part_width()),
      value_width_(valued_.first_part_width()) {
  require(keyed.size() == 2 && keyed[0].width == keyed[1].width && valued.size() == 4 &&
              valued[0].width == valued[1].width && valued[2].width == 1 &&
              (valued[3].width == 1 || valued[3].width == keyed[0].width) &&
              std::max(key_width_, value_width_) <= (1 << 12),
          "a delta net's inputs do not fit each other");
  by_channel_ = valued[3].width > 1;
  const size_t tap_size = static_cast<size_t>(heads()) * channels();
  taps_ = static_cast<int>(weights_.convolution.size() / tap_size);
  require(
      taps_ > 0 && taps_ <= kBlockTokens && taps_ * tap_size == weights_.convolution.size() &&
          std::cmp_equal(weights_.decay_scales.size(), heads()) &&
          std::cmp_equal(weights_.decay_biases.size(), heads() * (by_channel_ ? key_width_ : 1)) &&
          std::cmp_equal(weights_.norm.size(), valued[0].width),
      "a delta net's weights do not fit its heads");
  require(output_ && output_->width() == heads() * valued[0].width &&
              output_->takes_pieces_of(valued[0].width),
          "a delta net's output does not fit its heads");
  if (split_.results) require_rows(split_.results, heads() * value_width_);
  require(split_.ops > 0, "a delta net's share of the workers is out of range");

  const auto width = static_cast<float>(keyed[0].width);
  key_norm_.assign(keyed[0].width, 1 / std::sqrt(width));
  query_norm_.assign(keyed[0].width, 1 / width);
  allocate_states(heads(), state_floats(), input_width());
}

// The inputs after those remembered, the convolved rows, the results and the decays.
size_t DeltaNet::block_floats() const {
  return (taps_ - 1 + kBlockTokens) * input_width() +
         kBlockTokens * (channels() + value_width_ + decay_width());
}

// And the strip that guesses run on.
size_t DeltaNet::scratch_bytes() const {
  return sizeof(float) * (block_floats() + size_t{kStateStrip} * key_width_);
}

void DeltaNet::prepare(const Step& step, int workers) {
  keyed_.check_rows(step);
  valued_.check_rows(step);
  require(output_->rows_in(step) == step.rows(), "a delta net needs every token's row");
  states().check(step);
  require(!split_.results || split_.results->rows_in(step) == step.rows(),
          "a delta net needs every token's row");
  const int strips = value_width_ / kStateStrip;
  jobs_.clear();
  tasks_[0] = tasks_[1] = 0;
  for (const Sequence& sequence : step.sequences()) {
    // Every piece convolves the query and key again, so there are no more than its share of
    // workers.
    const int64_t share = int64_t{workers} * sequence.length / step.rows() / split_.ops;
    int pieces = 1;
    if (split_.results && sequence.length >= kBlockTokens && sequence.drafted == 0)
      pieces = static_cast<int>(std::clamp<int64_t>(ceil_div<int64_t>(share, heads()), 1, strips));
    while (strips % pieces != 0) --pieces;
    jobs_.push_back({sequence, pieces, {tasks_[0], tasks_[1]}});
    tasks_[0] += heads() * pieces;
    if (pieces > 1) tasks_[1] += heads() * pieces;
  }
}

void DeltaNet::run(const Step& /*step*/, int stage, int task, uint8_t* scratch) {
  const Job& job = job_of(jobs_, stage, task);
  const auto [head, piece] = std::div(task - job.first_task[stage], job.pieces);
  const int width = value_width_ / job.pieces;
  auto* floats = reinterpret_cast<float*>(scratch);
  if (stage == 0) {
    recur(job.sequence, {head, piece * width, width}, floats);
  } else {
    finish(job, head, piece, floats);
  }
}

void DeltaNet::read(int row, int head, float* input) const {
  keyed_.read(row, weights_.key_heads[head], input);
  valued_.read(row, head, input + keyed_.width());
}

void DeltaNet::recur(const Sequence& sequence, const Piece& piece, float* scratch) const {
  const size_t keys = key_width_;
  const size_t remembered = keys * value_width_;
  const auto input = [&](ptrdiff_t place) { return scratch + place * input_width(); };
  const float* before = states().source(sequence, piece.head);
  for (ptrdiff_t i = 0; i < taps_ - 1; ++i) {
    if (before == nullptr) {
      std::fill_n(input(i), channels(), 0.0F);
    } else {
      std::copy_n(before + remembered + i * channels(), channels(), input(i));
    }
  }
  float* matrix = states().resume(sequence, piece.head, keys * piece.column, keys * piece.width);
  const auto gather = [&](int row, float* place) { read(row, piece.head, place); };
  const float* upcoming = states().source(sequence, std::min(piece.head + 1, heads() - 1));
  const auto advance = [&](const States::Block& block) {
    run_block(piece, block, matrix, upcoming, scratch);
    for (int i = 0; block.kept() > 0 && i < taps_ - 1; ++i)
      std::copy_n(input(block.kept() + i), channels(), input(i));
  };
  states().take(sequence, piece.head, input(taps_ - 1), kBlockTokens, gather, advance);
  if (piece.width < value_width_) return;

  for (ptrdiff_t i = 0; i < taps_ - 1; ++i)
    std::copy_n(input(i), channels(), matrix + remembered + i * channels());
  states().seal(sequence, piece.head);
}

void DeltaNet::run_block(const Piece& piece, const States::Block& block, float* matrix,
                         const float* upcoming, float* scratch) const {
  const int count = block.count();
  const Kernels& kernels = output_->kernels();
  const int head = piece.head;
  const auto input = [&](int token) { return scratch + (taps_ - 1 + token) * input_width(); };
  float* mixed = input(kBlockTokens);
  float* results = mixed + kBlockTokens * channels();

  const int keys = static_cast<int>(key_norm_.size());
  std::array<float, kBlockTokens> rates{};
  float* decays = results + kBlockTokens * value_width_;
  const DecayRule rule{weights_.decay_scales[head], weights_.decay_bound};
  for (int token = 0; token < count; ++token) {
    float* query = mixed + token * (2 * key_width_ + piece.width);
    float* key = query + key_width_;
    kernels.convolve(input(token + 1 - taps_), input_width(),
                     &weights_.convolution[static_cast<size_t>(head) * taps_ * channels()], nullptr,
                     taps_, channels(), query);
    if (piece.column > 0)
      std::copy_n(key + key_width_ + piece.column, piece.width, key + key_width_);
    kernels.rms_norm(query, query_norm_.data(), kLengthEps / keys, keys, query);
    kernels.rms_norm(key, key_norm_.data(), kLengthEps / keys, keys, key);

    const float* logits = input(token) + channels() + value_width_;
    rates[token] = 1 / (1 + std::exp(-logits[0]));
    if (by_channel_) {
      kernels.channel_decays(logits + padded(1), weights_.decay_biases.data() + head * key_width_,
                             rule, key, key_width_, decays + token * decay_width());
    } else {
      decays[token] = decay_of(logits[padded(1)] + weights_.decay_biases[head], rule);
    }
  }
  kernels.delta_rule({mixed,
                      decays,
                      rates.data(),
                      count,
                      key_width_,
                      piece.width,
                      matrix,
                      results,
                      by_channel_,
                      {block.replayed, block.drafted, scratch + block_floats()},
                      upcoming});

  for (int token = block.replayed; token < count; ++token) {
    float* result = results + token * piece.width;
    if (piece.width == value_width_) {
      write(block.row(token), head, result, input(token) + channels());
    } else {
      std::copy_n(result, piece.width,
                  split_.results->floats(block.row(token)) + head * value_width_ + piece.column);
    }
  }
}

// A share of the tokens. The last also saves the inputs that the convolution must remember.
void DeltaNet::finish(const Job& job, int head, int share, float* scratch) const {
  const auto edge = [&](int index) {
    return job.sequence.first_row + job.sequence.length * index / job.pieces;
  };
  const int end = edge(share + 1);
  for (int row = edge(share); row < end; ++row) {
    valued_.read(row, head, scratch);
    write(row, head, split_.results->floats(row) + head * value_width_, scratch + value_width_);
  }
  if (share + 1 < job.pieces) return;
  states().seal(job.sequence, head);
  float* remembered = states().target(job.sequence, head) + key_width_ * value_width_;
  for (int row = end - (taps_ - 1); row < end; ++row) {
    read(row, head, scratch);
    remembered = std::copy_n(scratch, channels(), remembered);
  }
}

void DeltaNet::write(int row, int head, float* result, float* gate) const {
  const Kernels& kernels = output_->kernels();
  const int values = static_cast<int>(weights_.norm.size());
  kernels.rms_norm(result, weights_.norm.data(), weights_.eps, values, result);
  if (weights_.sigmoid_gate) {
    kernels.sigmoid_multiply(result, gate, values);
  } else {
    kernels.silu_multiply(gate, result, values);
  }
  output_->store(row, head * values, weights_.sigmoid_gate ? result : gate, values);
}

Cost DeltaNet::cost(const Step& /*step*/, int stage, int task) const {
  const Job& job = job_of(jobs_, stage, task);
  const double tokens = job.sequence.length;
  const double share = 1.0 / job.pieces;
  const Cost writing = output_->store_cost(value_width_);
  if (stage == 1) return (writing + Cost::of_floats(3 * value_width_)) * (tokens * share);
  const Cost token =
      Cost::of_floats(input_width()) +
      (job.pieces > 1 ? Cost::of_floats(share * value_width_) : writing) +
      Cost{.float_macs = 4 * share * key_width_ * value_width_ + (taps_ + 24) * channels()};
  const auto state = static_cast<double>(sizeof(float) * state_floats());
  return token * tokens + Cost{.memory_bytes = share * state, .row_bytes = share * state};
}

}  // namespace runtime
