// ggml's types with blocks of 32 columns.
#include "quant/packer.h"

namespace runtime {
namespace {

// Bit j of `bits` becomes bit 4 of column j.
void add_fifth_bits(uint32_t bits, Bytes16* codes) {
  using Octets = uint64_t __attribute__((vector_size(16)));
  constexpr uint64_t kEveryByte = 0x0101010101010101;
  constexpr Bytes16 kOwnBit = {1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
  for (int half = 0; half < 2; ++half, bits >>= 16) {
    const Octets repeated = {(bits & 255) * kEveryByte, (bits >> 8 & 255) * kEveryByte};
    const auto is_set = (reinterpret_cast<Bytes16>(repeated) & kOwnBit) == kOwnBit;
    codes[half] |= reinterpret_cast<Bytes16>(is_set) & 16;
  }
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
  if constexpr (Bits == 5) add_fifth_bits(read_u32(source), superblock.codes);
}

void import_mxfp4(const uint8_t* source, Superblock& superblock) {
  superblock.scale = source[0];
  split_nibbles(source + 1, superblock.codes);
}

}  // namespace

std::vector<Format> block_formats() {
  return {integer_format<forms::kCentred<8>, 34, import_q8_0>("Q8_0"),
          integer_format<forms::kCentred<4>, 18, import_nibbles<4, false>>("Q4_0"),
          integer_format<forms::kShifted<4>, 20, import_nibbles<4, true>>("Q4_1"),
          integer_format<forms::kCentred<5>, 22, import_nibbles<5, false>>("Q5_0"),
          integer_format<forms::kShifted<5>, 24, import_nibbles<5, true>>("Q5_1"),
          integer_format<forms::kIq4Nl, 18, import_nibbles<4, false>>("IQ4_NL"),
          integer_format<forms::kMxfp4, 17, import_mxfp4>("MXFP4")};
}

}  // namespace runtime
