#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/arithmetic.h"
#include "kernels/kernels.h"
#include "ops/cost.h"
#include "ops/step.h"
#include "threads/arena.h"

namespace runtime {

inline int padded(int columns) { return round_up(columns, kBlockColumns); }
size_t encoded_bytes(Encoding encoding, int columns);

// Which of a step's rows a value has.
enum class RowSet : uint8_t { kTokens, kOutputs };

// Rows that ops pass to each other, held in every encoding that their readers want, so that the
// writer quantizes them while they are in its cache.
class Activations {
 public:
  Activations(const Kernels& kernels, std::shared_ptr<Arena> arena, int capacity, int width,
              RowSet row_set, const std::vector<Encoding>& encodings);

  const Kernels& kernels() const { return *kernels_; }
  int capacity() const { return capacity_; }
  int width() const { return width_; }
  RowSet row_set() const { return row_set_; }
  bool has(Encoding encoding) const { return !rows_[static_cast<int>(encoding)].empty(); }
  // Whether `store` can write pieces of this width.
  bool takes_pieces_of(int columns) const;
  // Throws if the step has more rows than fit.
  int rows_in(const Step& step) const;

  const uint8_t* const* rows(Encoding encoding) const {
    return rows_[static_cast<int>(encoding)].data();
  }
  // All the memory of some consecutive rows.
  std::span<uint8_t> bytes(Encoding encoding, int first, int count) const;
  float* floats(int row) const { return reinterpret_cast<float*>(rows_[0][row]); }
  ptrdiff_t float_stride() const { return float_stride_; }

  // Writes a piece of a row, and the padding after the last piece.
  void store(int row, int column, const float* values, int count) const;
  // Makes the encodings that need the whole row, from its stored floats.
  void finish_row(int row) const;
  // Whether the two have the same shape and encodings, as `copy_row` needs.
  bool is_like(const Activations& other) const;
  void copy_row(const Activations& source, int row) const;

  // Of storing this many values, and of reading them as floats on the team that holds `reader`.
  Cost store_cost(double count) const;
  Cost read_cost(double count, const Activations& reader) const;

 private:
  const Kernels* kernels_;
  std::shared_ptr<Arena> arena_;
  int capacity_;
  int width_;
  RowSet row_set_;
  ptrdiff_t float_stride_ = 0;
  std::array<std::vector<uint8_t*>, kEncodingCount> rows_;
};

using ActivationsPtr = std::shared_ptr<Activations>;

// Throws if `value` is missing.
const Kernels& kernels_of(const ActivationsPtr& value);
// Throws unless `value` is there, with this width and encoding.
void require_rows(const ActivationsPtr& value, int width, Encoding encoding = Encoding::kF32);

}  // namespace runtime
