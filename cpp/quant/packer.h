// Turns an importer, which reads one source block of one row, into a Format.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>

#include "base/arithmetic.h"
#include "quant/format.h"

namespace runtime {

using Bytes16 = uint8_t __attribute__((vector_size(16)));

// One row of one superblock, unpacked. An importer fills what its form has.
struct Superblock {
  uint32_t scale;  // the stored bits
  uint16_t minimum_scale;
  uint8_t multipliers[16];
  uint8_t minimums[16];
  Bytes16 codes[16];     // columns 16i to 16i + 15
  uint32_t words[8][3];  // a grid's blocks
  uint16_t extras[8];
};

using Importer = void (*)(const uint8_t* source, Superblock& superblock);

inline uint16_t read_u16(const uint8_t* source) { return load_unaligned<uint16_t>(source); }
inline uint32_t read_u32(const uint8_t* source) { return load_unaligned<uint32_t>(source); }
inline Bytes16 read_16(const uint8_t* source) { return load_unaligned<Bytes16>(source); }

// The common block of 4-bit codes: byte j holds columns j and j + 16.
inline void split_nibbles(const uint8_t* source, Bytes16* codes) {
  codes[0] = read_16(source) & 15;
  codes[1] = read_16(source) >> 4;
}

namespace packing {

// `target` points at this row's word in the first plane.
template <int Bits>
void write_codes(Bytes16 first, Bytes16 second, uint8_t* target) {
  using Words = uint32_t __attribute__((vector_size(16)));
  const auto low = reinterpret_cast<Words>(first);
  const auto high = reinterpret_cast<Words>(second);
  const auto put = [&](ptrdiff_t word, uint32_t value) {
    store_unaligned(target + word * kWordPlane, value);
  };
  if constexpr (Bits == 8) {
    for (int word = 0; word < 4; ++word) put(word, low[word]), put(word + 4, high[word]);
  } else {
    const Words both = low | high << 4;
    if constexpr (Bits == 4) {
      for (int word = 0; word < 4; ++word) put(word, both[word]);
    } else if constexpr (Bits == 2) {
      for (int word = 0; word < 2; ++word) put(word, both[word] | both[word + 2] << 2);
    } else {
      put(0, both[0] | both[1] << 1 | both[2] << 2 | both[3] << 3);
    }
  }
}

template <Form F>
void write_block(const Superblock& superblock, ptrdiff_t block, ptrdiff_t row, uint8_t* target) {
  uint8_t* words = target + 4 * row;
  if constexpr (F.coding == Coding::kGrid) {
    for (ptrdiff_t word = 0; word < F.words(); ++word) {
      store_unaligned(words + word * kWordPlane, superblock.words[block][word]);
    }
    for (int byte = 0; byte < F.extra_bytes(); ++byte) {
      target[F.words() * kWordPlane + byte * kBytePlane + row] =
          superblock.extras[block] >> (8 * byte);
    }
  } else {
    constexpr int kLow = F.low_bits();
    constexpr uint8_t kMask = (1 << kLow) - 1;
    const Bytes16 first = superblock.codes[2 * block];
    const Bytes16 second = superblock.codes[2 * block + 1];
    write_codes<kLow>(first & kMask, second & kMask, words);
    if constexpr (F.bits > kLow) {
      write_codes<F.bits - kLow>(first >> kLow, second >> kLow,
                                 words + ptrdiff_t{kLow} * kWordPlane);
    }
  }
}

// Each list of fields is a whole number of bytes.
template <int Bits, int Count>
uint8_t* write_fields(const uint8_t* fields, uint8_t* target) {
  uint32_t pending = 0;
#pragma GCC unroll 16
  for (int i = 0; i < Count; ++i) {
    const int filled = i * Bits % 8;
    pending |= uint32_t{fields[i]} << filled;
    if (filled + Bits >= 8) {
      *target = pending;
      target += kBytePlane;
      pending >>= 8;
    }
  }
  return target;
}

template <Form F>
void write_header(const Superblock& superblock, ptrdiff_t row, uint8_t* target) {
  if constexpr (F.scale == ScaleType::kE8m0) {
    target[row] = superblock.scale;
  } else {
    store_unaligned(target + 2 * row, static_cast<uint16_t>(superblock.scale));
  }
  if constexpr (F.minimum == Minimum::kOwnScale) {
    store_unaligned(target + kHalfPlane + 2 * row, superblock.minimum_scale);
  }
  uint8_t* fields = target + F.scale_bytes() * kPanelRows + row;
  if constexpr (F.multiplier_bits > 0) {
    fields = write_fields<F.multiplier_bits, F.fields()>(superblock.multipliers, fields);
  }
  if constexpr (F.minimum_bits > 0)
    write_fields<F.minimum_bits, F.fields()>(superblock.minimums, fields);
}

template <Form F, int SourceBytes, Importer Import>
[[gnu::flatten]] void pack(const SourceRows& rows, const PanelLayout& layout, uint8_t* panel) {
  const uint8_t* source = rows.data;
  // The next panel's rows are fetched in file order; reading 16 rows at once defeats the hardware.
  const uint8_t* ahead = rows.data + kPanelRows * rows.stride;
  Superblock superblock;
  for (int left = layout.blocks, first = layout.skipped; left > 0; first = 0) {
    const int count = std::min(F.superblock - first, left);
    for (int row = 0; row < rows.count; ++row, ahead += SourceBytes) {
      for (int line = 0; line < SourceBytes; line += 64) __builtin_prefetch(ahead + line, 0, 2);
      Import(source + row * rows.stride, superblock);
      write_header<F>(superblock, row, panel);
      for (ptrdiff_t block = 0; block < count; ++block) {
        write_block<F>(superblock, first + block, row,
                       panel + F.header_bytes() + block * F.block_bytes());
      }
    }
    source += SourceBytes;
    panel += F.header_bytes() + count * F.block_bytes();
    left -= count;
  }
}

}  // namespace packing

template <Form F>
Format describe_format(std::string_view name, int source_columns, int source_bytes,
                       decltype(Format::pack) pack) {
  return {.name = name,
          .form = forms::index_of(F),
          .source_columns = source_columns,
          .source_bytes = source_bytes,
          .superblock = F.superblock,
          .header_bytes = F.header_bytes(),
          .block_bytes = F.block_bytes(),
          .zero = F.zero,
          .needs_codebook = F.coding == Coding::kLookup || F.coding == Coding::kGrid,
          .bf16_scales = false,
          .pack = pack};
}

template <Form F, int SourceBytes, Importer Import>
Format integer_format(std::string_view name) {
  return describe_format<F>(name, F.superblock * kBlockColumns, SourceBytes,
                            packing::pack<F, SourceBytes, Import>);
}

}  // namespace runtime
