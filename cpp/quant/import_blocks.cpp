// ggml's types with blocks of 32 to 128 columns.
#include <array>

#include "quant/packer.h"

namespace runtime {
namespace {

// Bit 4s + j, which is that of a column, becomes bit s of byte j.
uint32_t plane_of_bits(uint32_t bits) {
  static constexpr auto kOfByte = [] {
    std::array<uint32_t, 256> table{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
      for (int bit = 0; bit < 8; ++bit) table[byte] |= (byte >> bit & 1) << (bit % 4 * 8 + bit / 4);
    }
    return table;
  }();
  return kOfByte[bits & 255] | kOfByte[bits >> 8 & 255] << 2 | kOfByte[bits >> 16 & 255] << 4 |
         kOfByte[bits >> 24] << 6;
}

void import_q8_0(const uint8_t* source, Superblock& superblock) {
  superblock.scale = read_u16(source);
  superblock.codes[0] = read_16(source + 2) ^ 128;
  superblock.codes[1] = read_16(source + 18) ^ 128;
}

// A scale, an added minimum in the _1 types, the fifth bits in the Q5 types, then nibbles.
template <int Bits, bool HasMinimum>
void import_nibbles(const uint8_t* source, Superblock& superblock) {
  superblock.scale = read_u16(source);
  if constexpr (HasMinimum) superblock.minimum_scale = read_u16(source + 2) ^ 0x8000;
  source += HasMinimum ? 4 : 2;
  split_nibbles(source + (Bits == 5 ? 4 : 0), superblock.codes);
  superblock.has_fifth_bits = Bits == 5;
  if constexpr (Bits == 5) superblock.words[0][0] = plane_of_bits(read_u32(source));
}

void import_mxfp4(const uint8_t* source, Superblock& superblock) {
  superblock.scale = source[0];
  split_nibbles(source + 1, superblock.codes);
}

// The scale, 8 bytes of high bits, then nibbles. Byte j of those has the high bits of columns j,
// j + 16, j + 8 and j + 24.
void import_q6_0(const uint8_t* source, Superblock& superblock) {
  using Octets = uint64_t __attribute__((vector_size(16)));
  superblock.scale = read_u16(source);
  split_nibbles(source + 10, superblock.codes);
  const auto bits = load_unaligned<uint64_t>(source + 2);
  const Octets high = {bits, bits >> 4};
  superblock.codes[0] |= reinterpret_cast<Bytes16>(high << 4) & 0x30;
  superblock.codes[1] |= reinterpret_cast<Bytes16>(high << 2) & 0x30;
}

// Q1_0 and Q2_0: the scale, then 16 bytes of codes in column order.
template <int Bits>
void import_narrow(const uint8_t* source, Superblock& superblock) {
  superblock.scale = read_u16(source);
  for (ptrdiff_t i = 0; i < 8 / Bits; ++i)
    superblock.codes[i] = consecutive<Bits>(source + 2 + i * 2 * Bits);
}

// Four unsigned E4M3 multipliers, of which the NaN means 0. Then 8 bytes for each: byte j holds
// columns j and j + 8.
void import_nvfp4(const uint8_t* source, Superblock& superblock) {
  using Octets = uint64_t __attribute__((vector_size(16)));
  for (ptrdiff_t i = 0; i < 4; ++i) {
    superblock.multipliers[i] = source[i] == 0x7f ? 0 : source[i] & 0x7f;
    const auto nibbles = load_unaligned<uint64_t>(source + 4 + 8 * i);
    superblock.codes[i] = reinterpret_cast<Bytes16>(Octets{nibbles, nibbles >> 4}) & 15;
  }
}

void import_signed_bytes(const uint8_t* source, ptrdiff_t block, Superblock& superblock) {
  superblock.codes[2 * block] = read_16(source) ^ 128;
  superblock.codes[2 * block + 1] = read_16(source + 16) ^ 128;
}

}  // namespace

std::vector<Format> block_formats() {
  return {usual(integer_format<forms::kCentred<8>, 34, import_q8_0>("Q8_0")),
          usual(integer_format<forms::kCentred<4>, 18, import_nibbles<4, false>>("Q4_0")),
          integer_format<forms::kShifted<4>, 20, import_nibbles<4, true>>("Q4_1"),
          usual(integer_format<forms::kCentred<5>, 22, import_nibbles<5, false>>("Q5_0")),
          integer_format<forms::kShifted<5>, 24, import_nibbles<5, true>>("Q5_1"),
          usual(integer_format<forms::kIq4Nl, 18, import_nibbles<4, false>>("IQ4_NL")),
          usual(integer_format<forms::kMxfp4, 17, import_mxfp4>("MXFP4")),
          integer_format<forms::kQ60, 26, import_q6_0>("Q6_0"),
          integer_format<forms::kQ10, 18, import_narrow<1>>("Q1_0"),
          integer_format<forms::kQ20, 18, import_narrow<2>>("Q2_0"),
          integer_format<forms::kNvfp4, 36, import_nvfp4>("NVFP4"),
          integer_format<forms::kNvfp4, 36, import_nvfp4, Lead::kF32>("NVFP4_ROW"),
          integer_format<forms::kQ8Wide, 32, import_signed_bytes, Lead::kF32>("Q8_ROW"),
          integer_format<forms::kQ8Wide, 32, import_signed_bytes, Lead::kF32AndSum>("Q8_KV")};
}

}  // namespace runtime
