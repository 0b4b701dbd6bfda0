// ggml's types with blocks of 256 columns and no grid.
#include "quant/packer.h"

namespace runtime {
namespace {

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

template <class Columns>
void fill_codes(Superblock& superblock, Columns columns) {
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i) superblock.codes[i] = columns(i);
}

// 16 bytes of multiplier and minimum nibbles, 64 of codes, the two scales.
void import_q2_k(const uint8_t* source, Superblock& superblock) {
  store_unaligned(superblock.multipliers, read_16(source) & 15);
  store_unaligned(superblock.minimums, read_16(source) >> 4);
  fill_codes(superblock, [&](int i) { return sixteen<2>(source + 16, i); });
  superblock.scale = read_u16(source + 80);
  superblock.minimum_scale = read_u16(source + 82);
}

// 32 bytes of high bits, 64 of low bits, the multipliers' nibbles and top bits, the scale.
void import_q3_k(const uint8_t* source, Superblock& superblock) {
  fill_codes(superblock,
             [&](int i) { return sixteen<2>(source + 32, i) | sixteen<1>(source, i) << 2; });
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i) {
    const int low = source[96 + i % 8] >> (i / 8 * 4) & 15;
    superblock.multipliers[i] = low | (source[104 + i % 4] >> (i / 4 * 2) & 3) << 4;
  }
  superblock.scale = read_u16(source + 108);
}

// The two scales, 12 bytes of fields, Q5_K's 32 bytes of high bits, then nibbles. Fields 4 to 7
// have their low nibbles in the last four bytes and their top bits above fields 0 to 3.
template <int Bits>
void import_q4_k(const uint8_t* source, Superblock& superblock) {
  superblock.scale = read_u16(source);
  superblock.minimum_scale = read_u16(source + 2);
  const auto read_fields = [](uint32_t first, uint32_t nibbles, uint8_t* fields) {
    store_unaligned(fields, first & 0x3f3f3f3f);
    store_unaligned(fields + 4, (nibbles & 0x0f0f0f0f) | (first >> 2 & 0x30303030));
  };
  read_fields(read_u32(source + 4), read_u32(source + 12), superblock.multipliers);
  read_fields(read_u32(source + 8), read_u32(source + 12) >> 4, superblock.minimums);
  fill_codes(superblock, [&](int i) {
    if constexpr (Bits == 4) return sixteen<4>(source + 16, i);
    return sixteen<4>(source + 48, i) | sixteen<1>(source + 16, i) << 4;
  });
}

// 128 bytes of nibbles, 64 of high bits, 16 signed multipliers, the scale.
void import_q6_k(const uint8_t* source, Superblock& superblock) {
  fill_codes(superblock,
             [&](int i) { return sixteen<4, 64>(source, i) | sixteen<2>(source + 128, i) << 4; });
  store_unaligned(superblock.multipliers, read_16(source + 192) ^ 128);
  superblock.scale = read_u16(source + 208);
}

// The scale, the multipliers' top bits and nibbles, then nibbles as in IQ4_NL.
void import_iq4_xs(const uint8_t* source, Superblock& superblock) {
  superblock.scale = read_u16(source);
  for (int i = 0; i < 8; ++i) {
    const uint32_t low = read_u32(source + 4) >> (4 * i) & 15;
    superblock.multipliers[i] = low | (read_u16(source + 2) >> (2 * i) & 3) << 4;
  }
  fill_codes(superblock, [&](int i) { return sixteen<4, 16>(source + 8, i); });
}

void import_tq2_0(const uint8_t* source, Superblock& superblock) {
  fill_codes(superblock, [&](int i) { return sixteen<2>(source, i); });
  superblock.scale = read_u16(source + 64);
}

}  // namespace

std::vector<Format> superblock_formats() {
  return {integer_format<forms::kShiftedK<2, 16, 4>, 84, import_q2_k>("Q2_K"),
          integer_format<forms::kCentredK<3, 6>, 110, import_q3_k>("Q3_K"),
          integer_format<forms::kShiftedK<4, 32, 6>, 144, import_q4_k<4>>("Q4_K"),
          integer_format<forms::kShiftedK<5, 32, 6>, 176, import_q4_k<5>>("Q5_K"),
          integer_format<forms::kCentredK<6, 8>, 210, import_q6_k>("Q6_K"),
          integer_format<forms::kIq4Xs, 136, import_iq4_xs>("IQ4_XS"),
          integer_format<forms::kTernary, 66, import_tq2_0>("TQ2_0")};
}

}  // namespace runtime
