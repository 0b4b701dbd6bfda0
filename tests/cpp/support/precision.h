// The tiers under test, and how exact each can be. Every tolerance derives from this file.
#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

#include "kernels/dispatch.h"
#include "quant/format.h"

namespace runtime {

inline std::vector<const Kernels*> tested_tiers() { return available_kernels(); }

// Relative to a row's norm: 32 roundings of a float, and one of a half or of a BF16.
inline constexpr double kFloatNoise = 0x1p-19;
inline constexpr double kHalfNoise = 0x1p-11;
inline constexpr double kBf16Noise = 0x1p-8;
// An 8-bit code is off by peak / 127 / √12 on average, and a block peaks at up to √32 of its mean.
inline constexpr double kByteNoise = 0x1p-6;
// Attention is in fixed point. A page's 64 weights are each off by 1 / 32000 / √12 of a value, and
// their even average is an eighth as long as a value: 64 / 32000 / √12 in all.
inline constexpr double kAttentionNoise = 6e-4;

// From 17 rows up, some kernels round both sides of a product: AMX tiles to BF16, and the others to
// fixed point. There a slab's 512 values are at most 46,000 long, so each is off by √(512 / 12) /
// 46000 of that bound, which the scales of uneven blocks overstate by up to four times.
inline constexpr double kFixedNoise = 6e-4;
// Without VNNI, those of the types with blocks of 256 whose group's products fit two 16-bit sums
// have their input rounded to bytes under one scale for 256 columns.
inline bool rounds_input_to_bytes(const Kernels& tier, std::string_view format) {
  const int index = find_format(format).form;
  const Form& form = forms::kAll[index];
  const std::string_view name = tier.name;
  if (form.minimum != Minimum::kNone && form.group < kBlockColumns) return false;
  const int reach = form.minimum == Minimum::kNone ? form.zero : 1 << (form.bits - 1);
  return (name == "avx2" || name == "avx512bw") && tier.forms[index].exact_matmul != nullptr &&
         form.superblock == 8 && form.bits < 8 && reach * form.group <= 512;
}
// With AMX or VNNI, most types with blocks of 256 have both sides rounded to bytes instead.
inline bool rounds_to_bytes(const Kernels& tier, std::string_view format) {
  const int index = find_format(format).form;
  const Form& form = forms::kAll[index];
  const std::string_view name = tier.name;
  return (name.starts_with("amx") || name == "avx512" || name == "avxvnni") &&
         tier.forms[index].convert != nullptr && form.superblock == 8 && form.bits < 8 &&
         format != "Q2_K" && form.coding != Coding::kTrellis;
}
inline double tile_noise(const Kernels& tier, std::string_view format, int rows) {
  const FormKernels& kernel = tier.forms[find_format(format).form];
  if (rows <= 16) return 0;
  if (rounds_to_bytes(tier, format) || rounds_input_to_bytes(tier, format)) return 2 * kByteNoise;
  if (kernel.uses_tiles && (kernel.input == Encoding::kQ8 || kernel.input == Encoding::kF32))
    return 2 * kBf16Noise;
  return kernel.exact_matmul != nullptr ? 2 * kFixedNoise : 0;
}

// Tiles take a block's rests too, and so undo most of the input's own rounding.
inline bool reads_rests(const Kernels& tier, std::string_view format) {
  const FormKernels& kernel = tier.forms[find_format(format).form];
  return kernel.uses_tiles && kernel.input == Encoding::kQ8;
}

// What a product may change by when its row moves into a batch of up to `rows`: nothing, except
// for that rounding, and that tiles add BF16 terms in their own order.
inline double batch_noise(const Kernels& tier, std::string_view format, int rows) {
  const FormKernels& kernel = tier.forms[find_format(format).form];
  if (kernel.uses_tiles && kernel.input == Encoding::kBf16) return kFloatNoise;
  const double of_rests = rows > 16 && reads_rests(tier, format) ? kByteNoise : 0;
  return std::max(tile_noise(tier, format, rows), of_rests);
}

// The error of one product with weights of this format, from its input's encoding.
inline double product_noise(const Kernels& tier, std::string_view format) {
  const Encoding input = tier.forms[find_format(format).form].input;
  if (input == Encoding::kQ8 || input == Encoding::kQ8Row) return kByteNoise;
  return input == Encoding::kBf16 ? kBf16Noise : kFloatNoise;
}

inline double cache_noise(CacheType type) {
  if (type == CacheType::kQ8) return kByteNoise;
  return type == CacheType::kF16 || type == CacheType::kI16 ? kHalfNoise : 0;
}

}  // namespace runtime
