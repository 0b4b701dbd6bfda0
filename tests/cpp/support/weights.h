// Packed matrices of any format.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "kernels/kernels.h"
#include "quant/matrix.h"
#include "support/numbers.h"

namespace runtime {

using Bytes = std::vector<uint8_t>;

// On the heap, where AddressSanitizer sees both ends. Aligned to a cache line, and zeroed.
std::shared_ptr<uint8_t> aligned_bytes(size_t count);

// Random codes and grid entries within the format's range, the same on every call.
std::shared_ptr<const Codebook> codebook_for(const Format& format);

// Random source rows for `shape`. Every bit is random, but no block is huge, tiny or NaN.
Bytes random_source(const Format& format, const MatrixShape& shape, Random& random);

std::shared_ptr<Matrix> packed(const Format& format, const MatrixShape& shape, const Bytes& source);

Table dequantized(const Kernels& tier, const Matrix& matrix, int index = 0);

// A stack of matrices and their values, as the portable tier decodes them.
struct Weights {
  std::shared_ptr<Matrix> matrix;
  std::vector<Table> values;
};

Weights random_weights(std::string_view format, const MatrixShape& shape, Random& random);

}  // namespace runtime
