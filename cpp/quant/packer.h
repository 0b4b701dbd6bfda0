// Turns an importer, which reads one source block of one row, into a Format.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "base/arithmetic.h"
#include "base/half.h"
#include "quant/format.h"

namespace runtime {

using Bytes16 = uint8_t __attribute__((vector_size(16)));

// One row of one superblock, unpacked. An importer fills what its form has.
struct Superblock {
  uint32_t scale;  // the stored bits
  uint16_t minimum_scale;
  uint8_t multipliers[16];
  uint8_t minimums[16];
  uint8_t flags[16];
  Bytes16 codes[16];     // columns 16i to 16i + 15
  uint32_t words[8][4];  // the blocks of forms that have no plain run of codes
  uint32_t extras[8];
  bool has_fifth_bits;  // then each block's first word is their plane, and the codes are nibbles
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

// Columns 16i to 16i + 15 of an array of `Bits`-bit values. Such arrays come in runs of `Run`
// bytes: a run's lowest bits are its first `Run` columns, the next bits the next, and so on.
template <int Bits, int Run = 32>
Bytes16 sixteen(const uint8_t* values, ptrdiff_t i) {
  const ptrdiff_t layer = 16 * i / Run;
  const uint8_t* run = values + layer / (8 / Bits) * Run;
  const int shift = static_cast<int>(layer % (8 / Bits)) * Bits;
  // Shifting halves is one instruction, and the mask drops what crosses between bytes.
  using Halves = uint16_t __attribute__((vector_size(16)));
  constexpr uint8_t kMask = (1 << Bits) - 1;
  return reinterpret_cast<Bytes16>(load_unaligned<Halves>(run + 16 * i % Run) >> shift) & kMask;
}

// Value `i` of such an array. Runs of one byte are simply consecutive values.
template <int Bits, int Run = 1>
int field(const uint8_t* values, ptrdiff_t i) {
  const ptrdiff_t layer = i / Run;
  return values[layer / (8 / Bits) * Run + i % Run] >> (layer % (8 / Bits) * Bits) &
         ((1 << Bits) - 1);
}

template <class Columns>
void fill_codes(Superblock& superblock, Columns columns) {
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i) superblock.codes[i] = columns(i);
}

// Each of the low 8 bytes becomes two: its low `Bits` bits, then the next.
template <int Bits>
Bytes16 widen(Bytes16 packed) {
  constexpr uint8_t kMask = (1 << Bits) - 1;
  return __builtin_shufflevector(packed & kMask, packed >> Bits, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20,
                                 5, 21, 6, 22, 7, 23);
}

// Sixteen consecutive values of 4, 2 or 1 bits.
template <int Bits>
Bytes16 consecutive(const uint8_t* values) {
  Bytes16 packed{};
  __builtin_memcpy(&packed, values, size_t{2} * Bits);
  packed = widen<4>(packed);
  if constexpr (Bits < 4) packed = widen<2>(packed);
  return Bits < 2 ? widen<1>(packed) : packed;
}

using Words4 = uint32_t __attribute__((vector_size(16)));

// The word plane of 32 codes of one bit.
inline uint32_t bit_word(Bytes16 first, Bytes16 second) {
  const Words4 both = reinterpret_cast<Words4>(first) | reinterpret_cast<Words4>(second) << 4;
  return both[0] | both[1] << 1 | both[2] << 2 | both[3] << 3;
}

inline uint16_t extra_nibbles(uint32_t word) { return word | word >> 12; }

// What a file puts before each row's blocks: the row's scale as a half, or as a float, which
// other bytes may follow. Each value is the length.
enum class Lead : uint8_t { kNone = 0, kHalf = 2, kF32 = 4, kF32AndSum = 8 };

namespace packing {

// `target` points at this row's word in the first plane.
template <int Bits>
void write_codes(Bytes16 first, Bytes16 second, uint8_t* target) {
  const auto low = reinterpret_cast<Words4>(first);
  const auto high = reinterpret_cast<Words4>(second);
  const auto put = [&](ptrdiff_t word, uint32_t value) {
    store_unaligned(target + word * kWordPlane, value);
  };
  if constexpr (Bits == 8) {
    for (int word = 0; word < 4; ++word) put(word, low[word]), put(word + 4, high[word]);
  } else {
    const Words4 both = low | high << 4;
    if constexpr (Bits == 2) {
      for (int word = 0; word < 2; ++word) put(word, both[word] | both[word + 2] << 2);
    } else {
      put(0, bit_word(first, second));
    }
  }
}

template <Form F>
constexpr bool kHasCodes = F.coding < Coding::kGrid && !F.spare_bits;

// A block's first words, where there are 4 or 8, go to their planes four rows at a time: a quarter
// of the stores. A quad is four words of one row.
template <Form F>
constexpr int kQuads = kHasCodes<F> ? F.low_bits() / 4 : 0;
using FourRows = Words4[4];

inline void write_transposed(const FourRows& rows, uint8_t* target) {
  const Words4 low[] = {__builtin_shufflevector(rows[0], rows[1], 0, 4, 1, 5),
                        __builtin_shufflevector(rows[2], rows[3], 0, 4, 1, 5)};
  const Words4 high[] = {__builtin_shufflevector(rows[0], rows[1], 2, 6, 3, 7),
                         __builtin_shufflevector(rows[2], rows[3], 2, 6, 3, 7)};
  const auto put = [&](const Words4* pairs, ptrdiff_t word) {
    uint8_t* plane = target + word * kWordPlane;
    store_unaligned(plane, __builtin_shufflevector(pairs[0], pairs[1], 0, 1, 4, 5));
    store_unaligned(plane + kWordPlane, __builtin_shufflevector(pairs[0], pairs[1], 2, 3, 6, 7));
  };
  put(low, 0), put(high, 2);
}

template <Form F>
void stage_quads(const Superblock& superblock, ptrdiff_t row, FourRows* quads) {
  constexpr uint8_t kMask = (1 << F.low_bits()) - 1;
#pragma GCC unroll 8
  for (ptrdiff_t block = 0; block < F.superblock; ++block) {
    const auto low = reinterpret_cast<Words4>(superblock.codes[2 * block] & kMask);
    const auto high = reinterpret_cast<Words4>(superblock.codes[2 * block + 1] & kMask);
    if constexpr (kQuads<F> == 2) {
      quads[2 * block][row] = low, quads[2 * block + 1][row] = high;
    } else {
      quads[block][row] = low | high << 4;
    }
  }
}

// All but the block's quads.
template <Form F>
void write_block(const Superblock& superblock, ptrdiff_t block, ptrdiff_t row, uint8_t* target) {
  uint8_t* words = target + 4 * row;
  if constexpr (!kHasCodes<F>) {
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
    if constexpr (kQuads<F> == 0) write_codes<kLow>(first & kMask, second & kMask, words);
    words += ptrdiff_t{kLow} * kWordPlane;
    if (F.bits == 5 && superblock.has_fifth_bits) {
      store_unaligned(words, superblock.words[block][0]);
    } else if constexpr (F.bits > kLow) {
      write_codes<F.bits - kLow>(first >> kLow, second >> kLow, words);
    }
  }
}

// Each list of fields is a whole number of bytes.
template <int Bits, int Count, class Field>
uint8_t* write_fields(Field field, uint8_t* target) {
  uint32_t pending = 0;
#pragma GCC unroll 16
  for (int i = 0; i < Count; ++i) {
    const int filled = i * Bits % 8;
    pending |= static_cast<uint32_t>(field(i)) << filled;
    for (int byte = 0; byte < (filled + Bits) / 8; ++byte, target += kBytePlane, pending >>= 8)
      *target = pending;
  }
  return target;
}

template <Form F>
void write_header(const Superblock& superblock, ptrdiff_t row, uint8_t* target) {
  if constexpr (F.scale == ScaleType::kE8m0) {
    target[row] = superblock.scale;
  } else if constexpr (F.scale == ScaleType::kF32) {
    store_unaligned(target + 4 * row, superblock.scale);
  } else if constexpr (F.scale == ScaleType::kHalf) {
    store_unaligned(target + 2 * row, static_cast<uint16_t>(superblock.scale));
  }
  if constexpr (F.minimum == Minimum::kOwnScale) {
    store_unaligned(target + kHalfPlane + 2 * row, superblock.minimum_scale);
  }
  uint8_t* fields = target + F.scale_bytes() * kPanelRows + row;
  if constexpr (F.field_bits() > 0) {
    const auto field = [&](int i) {
      return (F.multiplier_bits > 0 ? superblock.multipliers[i] << F.flag_bits : 0) |
             (F.flag_bits > 0 ? superblock.flags[i] : 0);
    };
    fields = write_fields<F.field_bits(), F.fields()>(field, fields);
  }
  if constexpr (F.minimum_bits > 0)
    write_fields<F.minimum_bits, F.fields()>([&](int i) { return superblock.minimums[i]; }, fields);
}

template <Lead L>
void write_row_scales(const SourceRows& rows, uint8_t* panel) {
  for (ptrdiff_t row = 0; row < rows.count; ++row) {
    const uint8_t* lead = rows.scales + row * rows.stride;
    float scale = 1;
    if constexpr (L == Lead::kHalf) scale = half_to_float(read_u16(lead));
    if constexpr (L >= Lead::kF32) scale = load_unaligned<float>(lead);
    store_unaligned(panel + 4 * row, scale);
  }
}

// An importer reads a whole superblock. But one that takes a block's number reads that block
// alone, under the row's scale, which every header then repeats.
template <auto Import>
constexpr bool kImportsBlocks = !std::is_same_v<decltype(Import), Importer>;

template <Form F, int SourceBytes, auto Import, Lead L>
[[gnu::flatten]] void pack(const SourceRows& rows, const PanelLayout& layout, uint8_t* panel) {
  constexpr int kBytes = kImportsBlocks<Import> ? SourceBytes * F.superblock : SourceBytes;
  if constexpr (F.scale == ScaleType::kRow) write_row_scales<L>(rows, panel);
  panel += F.row_scale_bytes();
  const uint8_t* source = rows.data;
  // The next panel's rows are fetched in file order; reading 16 rows at once defeats the hardware.
  const uint8_t* ahead = rows.data + kPanelRows * rows.stride;
  Superblock superblock{};
  FourRows quads[std::max(1, F.superblock * kQuads<F>)];
  const SourceRows from = rows;  // a copy, which no store to the panel can change
  for (int left = layout.blocks, first = layout.skipped % F.superblock; left > 0; first = 0) {
    const int count = F.superblock == 1 ? 1 : std::min(F.superblock - first, left);
    uint8_t* blocks = panel + F.header_bytes();
    const auto take_row = [&](ptrdiff_t row, ptrdiff_t place) {
#pragma GCC unroll 8
      for (int line = 0; line < kBytes; line += 64) __builtin_prefetch(ahead + line, 0, 2);
      ahead += kBytes;
      if constexpr (kImportsBlocks<Import>) {
        const uint8_t* lead = from.scales + row * from.stride;
        superblock.scale = L == Lead::kHalf ? read_u16(lead) : read_u32(lead);
        for (ptrdiff_t block = 0; block < count; ++block)
          Import(source + row * from.stride + block * SourceBytes, block, superblock);
      } else {
        Import(source + row * from.stride, superblock);
      }
      if constexpr (kQuads<F> > 0) stage_quads<F>(superblock, place, quads);
      write_header<F>(superblock, row, panel);
      for (ptrdiff_t block = 0; block < count; ++block)
        write_block<F>(superblock, first + block, row, blocks + block * F.block_bytes());
    };
    for (ptrdiff_t row = 0; row < from.count; row += 4) {
      if (F.superblock == 1 && row + 4 <= from.count) {
        take_row(row, 0), take_row(row + 1, 1), take_row(row + 2, 2), take_row(row + 3, 3);
      } else {
        if (row + 4 > from.count) __builtin_memset(quads, 0, sizeof(quads));
        for (int place = 0; place < 4 && row + place < from.count; ++place)
          take_row(row + place, place);
      }
      for (ptrdiff_t block = 0; block < count; ++block) {
#pragma GCC unroll 2
        for (ptrdiff_t quad = 0; quad < kQuads<F>; ++quad) {
          write_transposed(quads[(first + block) * kQuads<F> + quad],
                           blocks + block * F.block_bytes() + 4 * (quad * kWordPlane + row));
        }
      }
    }
    source += kBytes;
    panel += F.header_bytes() + count * F.block_bytes();
    left -= count;
  }
}

}  // namespace packing

template <Form F>
Format describe_format(std::string_view name, int source_columns, int source_bytes,
                       decltype(Format::pack) pack, Lead lead = Lead::kNone) {
  return {.name = name,
          .form = forms::index_of(F),
          .source_columns = source_columns,
          .source_bytes = source_bytes,
          .source_lead_bytes = static_cast<int>(lead),
          .row_scale_bytes = F.row_scale_bytes(),
          .superblock = F.superblock,
          .header_bytes = F.header_bytes(),
          .block_bytes = F.block_bytes(),
          .zero = F.zero,
          .needs_codebook = F.has_codebook(),
          .bf16_scales = false,
          .pack = pack};
}

template <Form F, int SourceBytes, auto Import, Lead L = Lead::kNone>
Format integer_format(std::string_view name) {
  constexpr int kBlocks = packing::kImportsBlocks<Import> ? 1 : F.superblock;
  return describe_format<F>(name, kBlocks * kBlockColumns, SourceBytes,
                            packing::pack<F, SourceBytes, Import, L>, L);
}

inline Format usual(Format format) {
  format.is_usual = true;
  return format;
}

}  // namespace runtime
