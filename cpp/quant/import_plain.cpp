// Forms whose rows are plain dot products: floats, block FP8 and per-channel int8.
#include "quant/packer.h"

namespace runtime {
namespace {

// Copies `columns` values of each row into planes of `Cell`s, leaving the padding zero.
template <class Value, class Cell>
void transpose(const uint8_t* source, const SourceRows& rows, int columns, uint8_t* target) {
  constexpr ptrdiff_t kCell = sizeof(Cell);
  constexpr ptrdiff_t kLine = 64;
  const ptrdiff_t bytes = columns * ptrdiff_t{sizeof(Value)};
  const ptrdiff_t whole = bytes / kCell * kCell;
  for (ptrdiff_t line = 0; line < bytes; line += kLine) {
    for (ptrdiff_t row = 0; row < rows.count; ++row) {
      const uint8_t* from = source + row * rows.stride;
      uint8_t* to = target + row * kCell;
      __builtin_prefetch(from + line + 4 * kLine);
      for (ptrdiff_t at = line; at < std::min(line + kLine, whole); at += kCell) {
        store_unaligned(to + at * kPanelRows, load_unaligned<Cell>(from + at));
      }
      if (whole < bytes && line + kLine > whole) {
        store_unaligned(to + whole * kPanelRows, load_unaligned<Value>(from + whole));
      }
    }
  }
}

template <class Value, class Cell>
void pack_plain(const SourceRows& rows, const PanelLayout& /*layout*/, uint8_t* panel) {
  transpose<Value, Cell>(rows.data, rows, rows.columns, panel);
}

// A source block is a float scale and 128 E4M3 values.
constexpr int kFp8Bytes = 4 + 128;

void pack_fp8(const SourceRows& rows, const PanelLayout& layout, uint8_t* panel) {
  const uint8_t* source = rows.data;
  for (int left = layout.blocks, first = layout.skipped; left > 0; first = 0) {
    const int count = std::min(forms::kFp8.superblock - first, left);
    transpose<float, float>(source, rows, 1, panel);
    panel += forms::kFp8.header_bytes();
    transpose<uint8_t, uint8_t>(source + 4 + ptrdiff_t{first} * kBlockColumns, rows,
                                count * kBlockColumns, panel);
    panel += ptrdiff_t{count} * forms::kFp8.block_bytes();
    source += kFp8Bytes;
    left -= count;
  }
}

// A source block is the row's float scale, repeated so that rows can be cut, and 32 signed codes.
constexpr int kInt8Bytes = 4 + 32;

void pack_int8(const SourceRows& rows, const PanelLayout& layout, uint8_t* panel) {
  transpose<float, float>(rows.data, rows, 1, panel);
  panel += forms::kInt8.header_bytes();
  for (ptrdiff_t block = 0; block < layout.blocks; ++block, panel += forms::kInt8.block_bytes()) {
    for (ptrdiff_t row = 0; row < rows.count; ++row) {
      const uint8_t* codes = rows.data + row * rows.stride + block * kInt8Bytes + 4;
      packing::write_codes<8>(read_16(codes) ^ 128, read_16(codes + 16) ^ 128, panel + 4 * row);
    }
  }
}

}  // namespace

std::vector<Format> plain_formats() {
  return {describe_format<forms::kF32>("F32", 1, 4, pack_plain<uint32_t, uint32_t>),
          describe_format<forms::kF16>("F16", 1, 2, pack_plain<uint16_t, uint16_t>),
          describe_format<forms::kBf16>("BF16", 1, 2, pack_plain<uint16_t, uint32_t>),
          describe_format<forms::kFp8>("FP8_128", 128, kFp8Bytes, pack_fp8),
          describe_format<forms::kInt8>("W8A8", 32, kInt8Bytes, pack_int8)};
}

}  // namespace runtime
