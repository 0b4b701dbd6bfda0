// Group-wise checkpoints (AWQ, GPTQ, compressed-tensors), once their tensors are joined into rows.
// A source block is a 16-bit scale, a zero point byte unless symmetric, and a group's codes in
// column order from the lowest bits up.
#include "quant/packer.h"

namespace runtime {
namespace {

template <Form F>
constexpr int kHeaderBytes = F.has_minimum() ? 3 : 2;

// Each of the low 8 bytes becomes two: its low `Bits` bits, then the next.
template <int Bits>
Bytes16 widen(Bytes16 packed) {
  constexpr uint8_t kMask = (1 << Bits) - 1;
  return __builtin_shufflevector(packed & kMask, packed >> Bits, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20,
                                 5, 21, 6, 22, 7, 23);
}

template <Form F>
void import_group(const uint8_t* source, Superblock& superblock) {
  superblock.scale = read_u16(source);
  superblock.minimums[0] = source[2];
  for (ptrdiff_t i = 0; i < 2 * F.superblock; ++i) {
    Bytes16 packed{};
    __builtin_memcpy(&packed, source + kHeaderBytes<F> + i * 2 * F.bits, size_t{2} * F.bits);
    superblock.codes[i] = F.bits == 4 ? widen<4>(packed) : widen<2>(widen<4>(packed));
  }
}

template <Form F>
void add_formats(std::string_view f16_name, std::string_view bf16_name, std::vector<Format>& list) {
  Format format =
      integer_format<F, kHeaderBytes<F> + 4 * F.superblock * F.bits, import_group<F>>(f16_name);
  list.push_back(format);
  format.name = bf16_name;
  format.bf16_scales = true;
  list.push_back(format);
}

}  // namespace

std::vector<Format> group_formats() {
  std::vector<Format> list;
  add_formats<forms::kCentred<4, 1>>("S4_32_F16", "S4_32_BF16", list);
  add_formats<forms::kCentred<4, 2>>("S4_64_F16", "S4_64_BF16", list);
  add_formats<forms::kCentred<4, 4>>("S4_128_F16", "S4_128_BF16", list);
  add_formats<forms::kZeroPoint<4, 1>>("Z4_32_F16", "Z4_32_BF16", list);
  add_formats<forms::kZeroPoint<4, 2>>("Z4_64_F16", "Z4_64_BF16", list);
  add_formats<forms::kZeroPoint<4, 4>>("Z4_128_F16", "Z4_128_BF16", list);
  add_formats<forms::kZeroPoint<2, 1>>("Z2_32_F16", "Z2_32_BF16", list);
  add_formats<forms::kZeroPoint<2, 2>>("Z2_64_F16", "Z2_64_BF16", list);
  add_formats<forms::kZeroPoint<2, 4>>("Z2_128_F16", "Z2_128_BF16", list);
  return list;
}

}  // namespace runtime
