#include "support/weights.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <new>

#include "base/arithmetic.h"
#include "kernels/dispatch.h"

namespace runtime {
namespace {

// The forms' properties exist only at compile time.
template <int Index = 0>
int max_code(int form) {
  if constexpr (Index < forms::kCount) {
    constexpr Form kForm = forms::kAll[Index];
    if constexpr (kForm.has_codebook()) {
      if (form == Index)
        return kForm.max_code() - (kForm.coding == Coding::kLookup ? kForm.shift : 0);
    }
    return max_code<Index + 1>(form);
  }
  return 0;
}

const Kernels& portable() { return *available_kernels().front(); }

// Drawing until a block decodes to moderate values needs no table of where the scales lie. Where
// a scale leads the row, every block starts with the same one.
const std::vector<Bytes>& moderate_blocks(const Format& format) {
  static std::map<std::string_view, std::vector<Bytes>> drawn;
  std::vector<Bytes>& blocks = drawn[format.name];
  Random random;
  Bytes block(format.source_lead_bytes + format.source_bytes);
  while (blocks.size() < (format.source_columns == 1 ? 256 : 48)) {
    for (size_t i = blocks.empty() ? 0 : format.source_lead_bytes; i < block.size(); ++i)
      block[i] = random.bits();
    const auto matrix = packed(format, {1, 1, format.source_columns, 0}, block);
    const double peak = largest_magnitude(dequantized(portable(), *matrix)[0]);
    if (peak >= 0.0625 && peak < 0.5) blocks.push_back(block);
  }
  return blocks;
}

}  // namespace

std::shared_ptr<uint8_t> aligned_bytes(size_t count) {
  static constexpr std::align_val_t kLine{64};
  void* memory = std::memset(operator new(count, kLine), 0, count);
  return {static_cast<uint8_t*>(memory), [](uint8_t* start) { operator delete(start, kLine); }};
}

std::shared_ptr<const Codebook> codebook_for(const Format& format) {
  static std::map<int, std::shared_ptr<Codebook>> drawn;
  std::shared_ptr<Codebook>& codebook = drawn[format.form];
  if (codebook || !format.needs_codebook) return codebook;

  codebook = std::make_shared<Codebook>();
  Random random;
  const int most = max_code(format.form);
  for (uint8_t& code : codebook->codes) code = random.below(most + 1);
  codebook->codes[0] = format.zero;  // as in the real tables; the rows that pad a panel read it
  codebook->codes[1] = 0;
  codebook->codes[2] = most;
  const uint32_t nibbles = forms::kAll[format.form].indices == 4 ? 0x33333333 : 0x07070707;
  for (int32_t& entry : codebook->grid) entry = static_cast<int32_t>(random.bits() & nibbles);
  fold_grid(*codebook);
  return codebook;
}

Bytes random_source(const Format& format, const MatrixShape& shape, Random& random) {
  const std::vector<Bytes>& blocks = moderate_blocks(format);
  const size_t per_row = ceil_div(shape.skipped_columns + shape.columns, format.source_columns);
  const int lead = format.source_lead_bytes;
  Bytes source;
  for (size_t i = 0; i < per_row * shape.rows * shape.count; ++i) {
    const Bytes& block = blocks[random.bits() % blocks.size()];
    source.insert(source.end(), block.begin() + (i % per_row == 0 ? 0 : lead), block.end());
  }
  return source;
}

std::shared_ptr<Matrix> packed(const Format& format, const MatrixShape& shape,
                               const Bytes& source) {
  auto matrix = std::make_shared<Matrix>(
      format, shape, aligned_bytes(Matrix::bytes_for(format, shape)), codebook_for(format));
  const auto stride = static_cast<ptrdiff_t>(source.size()) / shape.count / shape.rows;
  const uint8_t* first = source.data();
  for (int index = 0; index < shape.count; ++index) {
    for (int panel = 0; panel < matrix->panels(); ++panel) {
      const uint8_t* rows = first + (index * shape.rows + panel * kPanelRows) * stride;
      matrix->pack_panel(panel, {rows, stride, rows}, nullptr, matrix->panel(index, panel));
    }
  }
  return matrix;
}

Table dequantized(const Kernels& tier, const Matrix& matrix, int index) {
  Table values(matrix.rows());
  std::vector<float> floats(round_up(matrix.columns(), kBlockColumns));
  for (int row = 0; row < matrix.rows(); ++row) {
    tier.forms[matrix.format().form].dequantize(
        matrix.layout(), matrix.panel(index, row / kPanelRows), row % kPanelRows, floats.data());
    values[row].assign(floats.begin(), floats.begin() + matrix.columns());
  }
  return values;
}

Weights random_weights(std::string_view name, const MatrixShape& shape, Random& random) {
  const Format& format = find_format(name);
  Weights weights{packed(format, shape, random_source(format, shape, random)), {}};
  for (int index = 0; index < shape.count; ++index) {
    weights.values.push_back(dequantized(portable(), *weights.matrix, index));
  }
  return weights;
}

}  // namespace runtime
