#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "loading/file_mapping.h"
#include "quant/matrix.h"
#include "threads/arena.h"

namespace runtime {

// A zeroed matrix that keeps its arena alive.
std::shared_ptr<Matrix> allocate_matrix(const std::shared_ptr<Arena>& arena, const Format& format,
                                        const MatrixShape& shape,
                                        std::shared_ptr<const Codebook> codebook);

// Equal places in memory, which the matrices of several stacks take turns in.
class Slots {
 public:
  Slots(const std::shared_ptr<Arena>& arena, int count, size_t bytes);

  // A stack whose matrices each lie `offset` bytes into some slot: at first, the first.
  std::shared_ptr<Matrix> matrix(size_t offset, const Format& format, const MatrixShape& shape,
                                 std::shared_ptr<const Codebook> codebook) const;

 private:
  int count_;
  size_t bytes_;
  std::shared_ptr<uint8_t> memory_;
};

// Source rows for part of a stack: `count` matrices from `first_matrix`, each with `rows` rows
// from `first_row`. The rows cover whole panels, or run to the matrix's end.
struct Load {
  int first_matrix;
  int first_row;
  int count;
  int rows;
  const uint8_t* data;
  ptrdiff_t matrix_stride;
  ptrdiff_t row_stride;
  size_t row_bytes;
};

void pack(Matrix& matrix, const Load& load);
// Lets ops read the stack's matrices from these places in the file, until they are packed.
void lend(Matrix& matrix, const std::shared_ptr<FileMapping>& file,
          std::span<const int64_t> offsets, uint32_t row_stride, size_t row_bytes);

// Writes whole source rows of `row_bytes` as floats, each padded to a multiple of 32.
void decode(const Format& format, int columns, std::shared_ptr<const Codebook> codebook,
            std::span<const uint8_t> rows, size_t row_bytes, float* values);

// Writes each column of a matrix as a row of Q8_0. `rows` is a multiple of 32.
void columns_as_q8_0(const float* matrix, int rows, int columns, uint8_t* target);

}  // namespace runtime
