#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

namespace runtime {

// A ragged batch, as runtime.graph.Batch describes it.
struct Batch {
  std::vector<int32_t> tokens;
  std::vector<int32_t> offsets;
  std::vector<int32_t> past;
  std::vector<int32_t> pages;  // [sequences][equal tables]
  std::vector<int32_t> outputs;
  std::vector<int32_t> states{};  // [sequences][source, target], or empty
};

struct Sequence {
  int first_row;
  int length;
  int past;
  const int32_t* pages;
  int source_state = 0;
  int target_state = 0;
};

// The sequences that an op serves, by their number of new tokens.
struct Lengths {
  int min = 1;
  int max = std::numeric_limits<int>::max();

  bool contains(int length) const { return min <= length && length <= max; }
};

// Where the logits go: a row for each output, padded to whole panels.
struct Logits {
  float* data = nullptr;
  int width = 0;
};

// A checked batch, and what ops look up in it.
class Step {
 public:
  Step(Batch batch, Logits logits);
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;

  int rows() const { return static_cast<int>(batch_.tokens.size()); }
  const std::vector<int32_t>& tokens() const { return batch_.tokens; }
  const std::vector<int32_t>& outputs() const { return batch_.outputs; }
  const std::vector<Sequence>& sequences() const { return sequences_; }
  int position(int row) const { return positions_[row]; }
  int page(int row) const { return row_pages_[row]; }
  int highest_page() const { return highest_page_; }
  int highest_state() const { return highest_state_; }
  const Logits& logits() const { return logits_; }

 private:
  void add_sequence(const Sequence& sequence, size_t table_size);
  void assign_states();

  Batch batch_;
  Logits logits_;
  std::vector<Sequence> sequences_;
  std::vector<int> positions_;
  std::vector<int> row_pages_;
  int highest_page_ = 0;
  int highest_state_ = 0;
};

}  // namespace runtime
