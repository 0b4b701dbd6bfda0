// The layouts that weights are packed in. Constants only: every instruction set includes this.
//
// A matrix is a run of panels of 16 rows. Within a panel every value is stored as a plane: the
// same byte, half or word of all 16 rows side by side, so that a vector lane is an output row and
// no kernel sums across lanes.
//
// A panel is a run of superblocks, each a header and then up to `superblock` blocks of 32 columns.
// Where a whole row has one scale, a plane of floats comes first, and the headers have none.
// A slice that starts or ends inside a superblock keeps the header and only its own blocks.
//   header  the scale; the minimum's scale; then bit fields over byte planes: each group's
//           multiplier above its flags, then each group's minimum
//   block   word planes. Step s (columns 4s to 4s + 3) takes the four bytes of one word. Codes of
//           n = 8, 4, 2 or 1 bits fill n words, step s in word s % n from bit (s / n) * n of each
//           byte. Codes of 3, 5 or 6 bits are a low part and a high part stored that way.
// weight = scale * multiplier * (code - zero) - minimum
#pragma once

#include <cstddef>
#include <cstdint>

namespace runtime {

inline constexpr int kPanelRows = 16;
inline constexpr int kBlockColumns = 32;
inline constexpr int kWordPlane = 4 * kPanelRows;
inline constexpr int kHalfPlane = 2 * kPanelRows;
inline constexpr int kBytePlane = kPanelRows;

enum class Coding : uint8_t {
  kF32,     // a word plane for each column
  kF16,     // a half plane for each column
  kBf16,    // a word plane for each pair of columns
  kFp8,     // a byte plane of E4M3 for each column, under a scale
  kInt8,    // 8-bit codes under one scale for the whole row
  kLinear,  // integer codes
  kLookup,  // indices into a table of codes. A group's flag adds `shift` to its codes.
  // Indices into a grid whose entries give those 4-bit indices, for 8 or 4 columns each. A block
  // is the indices' low bytes, then a word of signs (bit 4n + o for column n of octet o, in the
  // grid's order), then extra bits: the indices' high bits, whole-octet signs and a multiplier.
  kGrid,
  // A 5-bit index for every two columns: the first's code is in the table's first 32, the other's
  // in the rest. Each four indices take a word's bytes: their low nibbles fill two words, low half
  // first, and their top bits are the extra nibbles.
  kPairs,
  // A seed for every 8 or 4 columns. Each column multiplies it by kTrellisFactor, and its code is
  // 2 more than the sum of the product's bytes, less their top two bits. Seeds are halves, or else
  // low bytes and extra bits as in a grid; kTrellisStart and the flag's `shift` are added to them.
  // With signs, those replace the weights' own, and follow as a word of 1-bit codes.
  kTrellis,
  // Codes in base 3, as the digits of a fraction, first step first: five in each byte of a word,
  // then three in five bits, of which four are the extra nibbles and the fifth is a flag.
  kTrits,
};
// Extra nibbles are two extra bytes, which hold the low nibbles of a word w as w | w >> 12.

inline constexpr uint32_t kTrellisFactor = 0xcbac1fed;
inline constexpr int kTrellisStart = 4096;

enum class ScaleType : uint8_t { kNone, kHalf, kF32, kE8m0, kRow };

enum class Multiplier : uint8_t {
  kLinear,  // (field * step + offset) / divisor
  kLookup,  // the table's code for the field, less the zero
  kE4m3,    // half of that float, as the codes are doubled
};

enum class Minimum : uint8_t {
  kNone,
  kOwnScale,   // the minimum's scale, times the group's field if there is one
  kZeroPoint,  // the scale times the field
};

enum class Signs : uint8_t {
  kNone,
  kAll,
  kEvenParity,  // an octet's last sign is implied, and the word's top four bits are the extras
};

struct Form {
  Coding coding;
  int bits = 0;
  int zero = 0;
  int superblock = 1;
  int group = 32;  // columns that share a multiplier
  ScaleType scale = ScaleType::kHalf;
  Multiplier multiplier = Multiplier::kLinear;
  int multiplier_bits = 0;
  int step = 1;
  int offset = 0;
  int divisor = 1;
  Minimum minimum = Minimum::kNone;
  int minimum_bits = 0;
  int flag_bits = 0;
  int shift = 0;
  // The lowest bits of a block's eight halves are its flag and then a 7-bit multiplier. Seeds lie
  // above them; indices are the 15 bits there, xor themselves one place lower.
  bool spare_bits = false;
  // Grids and trellises only.
  int indices = 0;
  int index_high_bits = 0;
  Signs signs = Signs::kNone;
  int octet_sign_bits = 0;
  int block_multiplier_bits = 0;
  // Kernels that decode in registers are compiled for at most this many rows.
  int direct_rows = 8;

  constexpr bool operator==(const Form&) const = default;

  // Whether a row is one dot product, with no scaling between its blocks.
  consteval bool is_plain() const { return coding < Coding::kLinear; }
  consteval bool has_minimum() const { return minimum != Minimum::kNone; }
  consteval int max_code() const { return zero > 1 ? 2 * zero - 1 : (1 << bits) - 1; }
  consteval int low_bits() const { return bits == 3 ? 2 : bits == 5 || bits == 6 ? 4 : bits; }
  consteval bool has_codebook() const {
    return (coding >= Coding::kLookup && coding <= Coding::kPairs) ||
           multiplier == Multiplier::kLookup;
  }
  consteval int field_bits() const { return multiplier_bits + flag_bits; }
  // Multipliers and minimums in one header.
  consteval int fields() const { return field_bits() > 0 ? superblock * kBlockColumns / group : 1; }
  consteval int field_bytes() const { return fields() * (field_bits() + minimum_bits) / 8; }
  consteval int row_scale_bytes() const { return scale == ScaleType::kRow ? kWordPlane : 0; }
  consteval int scale_bytes() const {
    if (scale == ScaleType::kHalf) return minimum == Minimum::kOwnScale ? 4 : 2;
    return scale == ScaleType::kF32 ? 4 : scale == ScaleType::kE8m0 ? 1 : 0;
  }
  consteval int words() const {
    if (coding == Coding::kPairs) return 2;
    if (coding == Coding::kTrits) return 1;
    if (indices == 0) return bits;
    const int index_bytes = coding == Coding::kTrellis && index_high_bits == 0 ? 2 : 1;
    return indices * index_bytes / 4 + (signs == Signs::kNone ? 0 : 1);
  }
  consteval int extra_bytes() const {
    if (coding == Coding::kPairs || coding == Coding::kTrits) return 2;
    const int extras = indices * index_high_bits + octet_sign_bits + block_multiplier_bits;
    return signs == Signs::kEvenParity ? 0 : extras / 8;
  }
  consteval int header_bytes() const { return (scale_bytes() + field_bytes()) * kPanelRows; }
  consteval int block_bytes() const { return words() * kWordPlane + extra_bytes() * kBytePlane; }
};

namespace forms {

// clang-format off
inline constexpr Form kF32{.coding = Coding::kF32, .bits = 32, .scale = ScaleType::kNone};
inline constexpr Form kF16{.coding = Coding::kF16, .bits = 16, .scale = ScaleType::kNone};
inline constexpr Form kBf16{.coding = Coding::kBf16, .bits = 16, .scale = ScaleType::kNone};
inline constexpr Form kFp8{.coding = Coding::kFp8, .bits = 8, .superblock = 4,
                           .scale = ScaleType::kF32};
inline constexpr Form kInt8{.coding = Coding::kInt8, .bits = 8, .zero = 128, .superblock = 1 << 15,
                            .scale = ScaleType::kF32};

template <int Bits, int Superblock = 1>
inline constexpr Form kCentred{.coding = Coding::kLinear, .bits = Bits, .zero = 1 << (Bits - 1),
                               .superblock = Superblock};
template <int Bits>
inline constexpr Form kShifted{.coding = Coding::kLinear, .bits = Bits,
                               .minimum = Minimum::kOwnScale};
template <int Bits, int Superblock>
inline constexpr Form kZeroPoint{.coding = Coding::kLinear, .bits = Bits, .superblock = Superblock,
                                 .minimum = Minimum::kZeroPoint, .minimum_bits = 8};
template <int Bits, int Group, int FieldBits>
inline constexpr Form kShiftedK{.coding = Coding::kLinear, .bits = Bits, .superblock = 8,
                                .group = Group, .multiplier_bits = FieldBits,
                                .minimum = Minimum::kOwnScale, .minimum_bits = FieldBits};
template <int Bits, int FieldBits>
inline constexpr Form kCentredK{.coding = Coding::kLinear, .bits = Bits, .zero = 1 << (Bits - 1),
                                .superblock = 8, .group = 16, .multiplier_bits = FieldBits,
                                .offset = -(1 << (FieldBits - 1))};
inline constexpr Form kTernary{.coding = Coding::kLinear, .bits = 2, .zero = 1, .superblock = 8};
inline constexpr Form kQ20{.coding = Coding::kLinear, .bits = 2, .zero = 1, .superblock = 2,
                           .direct_rows = 1};
inline constexpr Form kQ60{.coding = Coding::kLinear, .bits = 6, .zero = 32, .direct_rows = 2};
inline constexpr Form kQ8Wide{.coding = Coding::kLinear, .bits = 8, .zero = 128, .superblock = 8,
                              .scale = ScaleType::kF32, .direct_rows = 1};
inline constexpr Form kTq10{.coding = Coding::kTrits, .bits = 2, .zero = 1, .superblock = 8,
                            .flag_bits = 4, .direct_rows = 1};

inline constexpr Form kIq4Nl{.coding = Coding::kLookup, .bits = 4, .zero = 128};
inline constexpr Form kIq4Xs{.coding = Coding::kLookup, .bits = 4, .zero = 128, .superblock = 8,
                             .multiplier_bits = 6, .offset = -32};
inline constexpr Form kMxfp4{.coding = Coding::kLookup, .bits = 4, .zero = 16,
                             .scale = ScaleType::kE8m0};
inline constexpr Form kNvfp4{.coding = Coding::kLookup, .bits = 4, .zero = 16, .superblock = 2,
                             .group = 16, .scale = ScaleType::kRow, .multiplier = Multiplier::kE4m3,
                             .multiplier_bits = 8, .direct_rows = 2};
inline constexpr Form kQ10{.coding = Coding::kLookup, .bits = 1, .zero = 8, .superblock = 4,
                           .direct_rows = 1};

// ik_llama.cpp's IQn_K have a multiplier for 16 columns, and its IQn_KS for 32 under a row's scale.
consteval Form shifted_lookup(int bits, int group, int multiplier_bits, int step, int offset) {
  constexpr int kShifts[] = {5, 4, 4, 2, 1};
  return {.coding = Coding::kLookup, .bits = bits, .zero = bits < 4 ? 8 << bits : 128,
          .superblock = 8, .group = group,
          .scale = group == 16 ? ScaleType::kHalf : ScaleType::kRow,
          .multiplier_bits = multiplier_bits, .step = step, .offset = offset, .flag_bits = 1,
          .shift = kShifts[bits - 2], .direct_rows = 2};
}
inline constexpr Form kIq2K = shifted_lookup(2, 16, 4, 1, -8);
inline constexpr Form kIq3K = shifted_lookup(3, 16, 5, 2, -31);
// These two have a multiplier bit to spare: whole bytes are faster to read.
inline constexpr Form kIq4K = shifted_lookup(4, 16, 7, 1, -32);
inline constexpr Form kIq5K = shifted_lookup(5, 16, 7, 1, -32);
inline constexpr Form kIq6K = shifted_lookup(6, 16, 8, 1, -128);
inline constexpr Form kIq2Ks = shifted_lookup(2, 32, 5, 1, -16);
inline constexpr Form kIq3Ks = shifted_lookup(3, 32, 5, 1, -16);
inline constexpr Form kIq4Ks = shifted_lookup(4, 32, 7, 2, -127);
inline constexpr Form kIq5Ks = shifted_lookup(5, 32, 7, 2, -127);
inline constexpr Form kIq4Kss{.coding = Coding::kLookup, .bits = 4, .zero = 128, .superblock = 8,
                              .scale = ScaleType::kRow, .step = 2, .offset = -127, .shift = 4,
                              .spare_bits = true, .direct_rows = 1};
inline constexpr Form kIq2Kl{.coding = Coding::kPairs, .zero = 64, .superblock = 8,
                             .scale = ScaleType::kRow, .multiplier_bits = 6, .offset = -32,
                             .direct_rows = 2};

inline constexpr Form kIq1Kt{.coding = Coding::kTrellis, .zero = 128, .superblock = 8,
                             .scale = ScaleType::kRow, .multiplier = Multiplier::kLookup,
                             .indices = 4, .index_high_bits = 5, .block_multiplier_bits = 4,
                             .direct_rows = 1};
inline constexpr Form kIq2Kt{.coding = Coding::kTrellis, .zero = 128, .superblock = 8,
                             .scale = ScaleType::kRow, .multiplier = Multiplier::kLookup,
                             .multiplier_bits = 4, .indices = 4, .direct_rows = 1};
inline constexpr Form kIq3Kt{.coding = Coding::kTrellis, .zero = 128, .superblock = 8,
                             .scale = ScaleType::kRow, .multiplier_bits = 4, .indices = 4,
                             .signs = Signs::kAll, .direct_rows = 1};
inline constexpr Form kIq4Kt{.coding = Coding::kTrellis, .zero = 128, .superblock = 8,
                             .scale = ScaleType::kRow, .offset = -64, .shift = 1 << 15,
                             .spare_bits = true, .indices = 8, .direct_rows = 1};

inline constexpr Form kIq1S{.coding = Coding::kGrid, .zero = 16, .superblock = 8, .step = 2,
                            .offset = 1, .divisor = 8, .indices = 4, .index_high_bits = 3,
                            .octet_sign_bits = 1, .block_multiplier_bits = 3};
inline constexpr Form kIq1M{.coding = Coding::kGrid, .zero = 16, .superblock = 8, .group = 16,
                            .multiplier_bits = 3, .step = 2, .offset = 1, .divisor = 8,
                            .indices = 4, .index_high_bits = 3, .octet_sign_bits = 4};
inline constexpr Form kIq1MRow{.coding = Coding::kGrid, .zero = 16, .superblock = 8, .group = 16,
                               .multiplier_bits = 4, .divisor = 8, .indices = 4,
                               .index_high_bits = 3, .octet_sign_bits = 4, .direct_rows = 1};
inline constexpr Form kIq2Xxs{.coding = Coding::kGrid, .zero = 64, .superblock = 8, .step = 2,
                              .offset = 1, .divisor = 8, .indices = 4, .signs = Signs::kEvenParity,
                              .block_multiplier_bits = 4};
inline constexpr Form kIq2Xs{.coding = Coding::kGrid, .zero = 64, .superblock = 8, .group = 16,
                             .multiplier_bits = 4, .step = 2, .offset = 1, .divisor = 8,
                             .indices = 4, .index_high_bits = 1, .signs = Signs::kEvenParity};
inline constexpr Form kIq2S{.coding = Coding::kGrid, .zero = 64, .superblock = 8, .group = 16,
                            .multiplier_bits = 4, .step = 2, .offset = 1, .divisor = 8,
                            .indices = 4, .index_high_bits = 2, .signs = Signs::kAll};
inline constexpr Form kIq3Xxs{.coding = Coding::kGrid, .zero = 64, .superblock = 8, .step = 2,
                              .offset = 1, .divisor = 4, .indices = 8, .signs = Signs::kEvenParity,
                              .block_multiplier_bits = 4};
inline constexpr Form kIq3S{.coding = Coding::kGrid, .zero = 16, .superblock = 8,
                            .multiplier_bits = 4, .step = 2, .offset = 1, .indices = 8,
                            .index_high_bits = 1, .signs = Signs::kAll};

// Kernels are compiled for each of these.
inline constexpr Form kAll[] = {
    kF32, kF16, kBf16, kFp8, kInt8,
    kCentred<8>, kCentred<5>, kCentred<4>, kCentred<4, 2>, kCentred<4, 4>, kTernary,
    kShifted<4>, kShifted<5>,
    kZeroPoint<4, 1>, kZeroPoint<4, 2>, kZeroPoint<4, 4>,
    kZeroPoint<2, 1>, kZeroPoint<2, 2>, kZeroPoint<2, 4>,
    kShiftedK<2, 16, 4>, kShiftedK<4, 32, 6>, kShiftedK<5, 32, 6>, kCentredK<3, 6>, kCentredK<6, 8>,
    kIq4Nl, kIq4Xs, kMxfp4,
    kIq1S, kIq1M, kIq2Xxs, kIq2Xs, kIq2S, kIq3Xxs, kIq3S,
    kQ10, kQ20, kQ60, kQ8Wide, kTq10, kNvfp4, kIq1MRow,
    kIq2K, kIq3K, kIq4K, kIq5K, kIq6K, kIq2Ks, kIq3Ks, kIq4Ks, kIq5Ks, kIq4Kss, kIq2Kl,
    kIq1Kt, kIq2Kt, kIq3Kt, kIq4Kt};
// clang-format on

inline constexpr int kCount = sizeof(kAll) / sizeof(Form);

consteval int index_of(Form form) {
  int index = 0;
  while (kAll[index] != form) ++index;
  return index;
}

}  // namespace forms

// The tables of a form that has them. A grid entry of 8 columns has columns 0 to 3 in its bytes'
// low nibbles and 4 to 7 in the high ones; one of 4 columns has the low nibbles alone. A sign
// sets bit 3 of a nibble.
struct Codebook {
  uint8_t codes[64];
  int32_t grid[2048];
  // The same entries in 16 bits, for lookup in registers: the high half moved down into the free
  // bits of the low one. That is by 12 bits for 4 columns, and by 14 for 8, whose indices are
  // below 4.
  alignas(64) uint16_t folded[2048];
};

// What a kernel knows about packed panels.
struct PanelLayout {
  size_t panel_bytes;
  int blocks;
  int skipped;  // blocks of the first superblock that lie before the slice
  bool bf16_scales;
  const Codebook* codebook;
  bool is_halved = false;  // of kF32: the panels are kBf16's, whose inputs stay floats
};

// A panel's rows as a file stores them.
struct StoredPanel {
  const uint8_t* data;
  ptrdiff_t stride;
  const uint8_t* upcoming;  // rows that will probably be read next
  ptrdiff_t gap = 0;        // of other slices' blocks, after a scale that leads each row
};

// For whole panels of whole superblocks, in the layout of the form's usual type.
using PackUsual = void (*)(const StoredPanel&, const PanelLayout&, uint8_t* panel);

}  // namespace runtime
