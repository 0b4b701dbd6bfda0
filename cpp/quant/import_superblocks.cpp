// ggml's types with blocks of 256 columns and no grid.
#include "quant/packer.h"

namespace runtime {
namespace {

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

// 48 bytes that are fractions of five digits in base 3, 4 of four digits, the scale. A run of
// 32, 16 or 4 bytes has its first digits in its first columns, and so on.
void import_tq1_0(const uint8_t* source, Superblock& superblock) {
  uint8_t digits[256 + 12];
  uint8_t* next = digits;
  const auto read_run = [&](ptrdiff_t start, ptrdiff_t width, int count, ptrdiff_t stride) {
    Bytes16 fractions{};
    __builtin_memcpy(&fractions, source + start, width);
    for (int digit = 0; digit < count; ++digit, fractions *= 3)
      store_unaligned(next + digit * stride, -((fractions > 85) + (fractions > 170)));
  };
  read_run(0, 16, 5, 32), next += 16;
  read_run(16, 16, 5, 32), next += 144;
  read_run(32, 16, 5, 16), next += 80;
  read_run(48, 4, 4, 4);
  for (ptrdiff_t block = 0; block < 8; ++block) {
    uint32_t numbers[2] = {};  // of five digits and of three, four to a word
    for (ptrdiff_t step = 0; step < 8; ++step)
      numbers[step / 5] = 3 * numbers[step / 5] + read_u32(digits + 32 * block + 4 * step);
    uint32_t rest = 0;
    superblock.words[block][0] = superblock.flags[block] = 0;
    for (int byte = 0; byte < 4; ++byte) {
      superblock.words[block][0] |= ceil_div((numbers[0] >> 8 * byte & 255) * 256, 243U)
                                    << 8 * byte;
      const uint32_t fraction = ceil_div((numbers[1] >> 8 * byte & 255) * 32, 27U);
      rest |= (fraction & 15) << 8 * byte;
      superblock.flags[block] |= fraction >> 4 << byte;
    }
    superblock.extras[block] = extra_nibbles(rest);
  }
  superblock.scale = read_u16(source + 52);
}

// A half scale and 256 signed codes.
void import_q8_256(const uint8_t* source, Superblock& superblock) {
  superblock.scale = __builtin_bit_cast(uint32_t, half_to_float(read_u16(source)));
  fill_codes(superblock, [&](ptrdiff_t i) { return read_16(source + 2 + 16 * i) ^ 128; });
}

}  // namespace

std::vector<Format> superblock_formats() {
  return {integer_format<forms::kShiftedK<2, 16, 4>, 84, import_q2_k>("Q2_K"),
          integer_format<forms::kCentredK<3, 6>, 110, import_q3_k>("Q3_K"),
          usual(integer_format<forms::kShiftedK<4, 32, 6>, 144, import_q4_k<4>>("Q4_K")),
          usual(integer_format<forms::kShiftedK<5, 32, 6>, 176, import_q4_k<5>>("Q5_K")),
          usual(integer_format<forms::kCentredK<6, 8>, 210, import_q6_k>("Q6_K")),
          integer_format<forms::kIq4Xs, 136, import_iq4_xs>("IQ4_XS"),
          integer_format<forms::kTernary, 66, import_tq2_0>("TQ2_0"),
          integer_format<forms::kTq10, 54, import_tq1_0>("TQ1_0"),
          integer_format<forms::kQ8Wide, 258, import_q8_256>("Q8_256")};
}

}  // namespace runtime
