#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <vector>

namespace runtime {

// A ragged batch, as runtime.graph.Batch describes it.
struct Batch {
  std::vector<int32_t> tokens;
  std::vector<int32_t> offsets;
  std::vector<int32_t> past;
  std::vector<int32_t> pages;  // [pools][sequences][equal tables]
  std::vector<int32_t> outputs;
  std::vector<int32_t> states{};   // [sequences][source, target], or empty
  int pools = 1;                   // with 1, the same tables serve every pool
  std::vector<int32_t> drafted{};  // [sequences], or empty
  std::vector<int32_t> tiers{};    // how many of the first sequences each has; by default, all
};

struct Sequence {
  int first_row;
  int length;
  int past;
  const int32_t* pages;  // in the first pool
  int source_state = 0;
  int target_state = 0;
  int drafted = 0;  // its last rows, which the next step may take back
};

// The rows that an op serves: those within some positions, of sequences with so many of them.
struct Lengths {
  int min = 1;
  int max = std::numeric_limits<int>::max();
  int first_position = 0;
  int end_position = std::numeric_limits<int>::max();

  Sequence part_of(Sequence sequence) const;  // of length 0 if none is served
  bool operator==(const Lengths&) const = default;
};

// Where the logits go: a row for each output, padded to whole panels.
struct Logits {
  float* data = nullptr;
  int width = 0;
};

// A checked batch, and what ops look up in it.
class Step {
 public:
  static constexpr int kWhole = std::numeric_limits<int>::max();

  Step(Batch batch, Logits logits);
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;

  int rows() const { return static_cast<int>(batch_.tokens.size()); }
  const std::vector<int32_t>& tokens() const { return batch_.tokens; }
  const std::vector<int32_t>& outputs() const { return batch_.outputs; }
  const std::vector<Sequence>& sequences() const { return sequences_; }
  int position(int row) const { return positions_[row]; }
  const int32_t* pages(const Sequence& sequence, int pool) const {
    return sequence.pages + table_offset(pool);
  }
  int page(int row, int pool) const { return row_pages_[row][table_offset(pool)]; }
  const int32_t* table(int row, int pool) const;  // of the row's sequence
  int highest_page(int pool) const;               // throws if the batch has no tables for the pool
  int highest_state() const { return highest_state_; }
  const Logits& logits() const { return logits_; }
  // Its first sequences, maybe none, with all its outputs.
  const Step& tier(size_t index) const {
    return index < tiers_.size() && tiers_[index] ? *tiers_[index] : *this;
  }

 private:
  Step(const Step& whole, int sequences);

  void check_outputs() const;
  void add_sequence(const Sequence& sequence, size_t table_size);
  void assign_states();
  size_t table_offset(int pool) const { return batch_.pools > 1 ? pool * pool_size_ : 0; }

  Batch batch_;
  Logits logits_;
  std::vector<Sequence> sequences_;
  std::vector<int> positions_;
  std::vector<const int32_t*> row_pages_;  // in the first pool
  size_t pool_size_ = 0;                   // of one pool's tables
  std::vector<int> highest_pages_;
  int highest_state_ = 0;
  std::vector<std::unique_ptr<const Step>> tiers_;  // null where a tier has every sequence
};

}  // namespace runtime
