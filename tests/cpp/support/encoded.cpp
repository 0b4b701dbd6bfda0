#include "support/encoded.h"

#include "ops/activations.h"
#include "support/weights.h"

namespace runtime {
namespace {

double value_at(Encoding encoding, const uint8_t* bytes, size_t column) {
  switch (encoding) {
    case Encoding::kF32:
      return load_unaligned<float>(bytes + 4 * column);
    case Encoding::kBf16:
      return __builtin_bit_cast(float,
                                uint32_t{load_unaligned<uint16_t>(bytes + 2 * column)} << 16);
    case Encoding::kQ8: {
      const auto block = load_unaligned<Q8Block>(bytes + column / kBlockColumns * sizeof(Q8Block));
      return double{block.scale} * block.codes[column % kBlockColumns];
    }
    case Encoding::kQ8Row:
      break;
  }
  return double{load_unaligned<Q8RowHeader>(bytes).scale} *
         static_cast<int8_t>(bytes[kQ8RowCodes + column]);
}

}  // namespace

std::shared_ptr<uint8_t> encoded(const Kernels& tier, Encoding encoding, const Row& row) {
  const int count = padded(static_cast<int>(row.size()));
  std::vector<float> floats = to_floats(row);
  floats.resize(count);
  auto bytes = aligned_bytes(encoded_bytes(encoding, count));
  tier.encode[static_cast<int>(encoding)](floats.data(), count, bytes.get());
  return bytes;
}

Row decoded(Encoding encoding, const uint8_t* bytes, int width) {
  Row row(width);
  for (int column = 0; column < width; ++column) row[column] = value_at(encoding, bytes, column);
  return row;
}

}  // namespace runtime
