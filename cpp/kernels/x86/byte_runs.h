// Both sides of a product, rounded to signed bytes under one scale for each run of 256 columns. A
// run's products are then one integer sum. Only types with blocks of 256 have room for that in
// their error: their usual arithmetic has such scales for the input.
#pragma once

#include "kernels/matmul/byte_codes.h"
#include "kernels/matmul/unpacked_block.h"
#include "kernels/x86/row_runs.h"

namespace runtime::RUNTIME_ISA {

inline constexpr int kRunSteps = kRunBlocks * kBlockSteps;
inline constexpr int kVectorBlocks = sizeof(I32) / kBlockColumns;

// Not with a minimum for every 16 columns, where the coarser input costs the most accuracy; nor for
// trellises, whose codes seldom come near their bound.
consteval bool rounds_to_bytes(Form form) {
  return !form.is_plain() && form.superblock == kRunBlocks && form.bits < 8 &&
         !(form.has_minimum() && form.group < kBlockColumns) && form.coding != Coding::kTrellis;
}

// The size of a form's furthest code from its zero.
consteval float reach_of(Form form) {
  return static_cast<float>(greater(form.zero, form.max_code() - form.zero));
}

// Adding this leaves a float's nearest whole number in its low bits.
inline constexpr float kWholeNumbers = 0x1.8p23F;

RUNTIME_INLINE inline U16 low_half_twice(F32 x) {
  return [&]<int... I>(std::integer_sequence<int, I...>) RUNTIME_INLINE {
    const auto bytes = reinterpret_cast<U8>(x);
    return reinterpret_cast<U16>(__builtin_shufflevector(bytes, bytes, (I / 4 * 4 + I % 2)...));
  }(std::make_integer_sequence<int, sizeof(U8)>());
}

// `high_bytes` takes each half's high byte from both, `low`'s below. `scaled_codes` gives a
// vector's blocks with their rests, each times its fraction.
#ifdef __AVX512BW__
RUNTIME_INLINE inline I32 high_bytes(I32 low, I32 high) {
  const __m512i order = _mm512_set4_epi32(0x0f000d, 0x0b0009, 0x070005, 0x030001);
  return lanes(_mm512_mask_shuffle_epi8(raw(high), 0x5555555555555555, raw(low), order));
}

RUNTIME_INLINE inline I32 scaled_codes(const Q8Block& first, int32_t first_fraction,
                                       const Q8Block& last, int32_t last_fraction) {
  const __m512i codes =
      _mm512_inserti64x4(_mm512_castsi256_si512(load_unaligned<__m256i>(first.codes)),
                         load_unaligned<__m256i>(last.codes), 1);
  const auto nibbles = reinterpret_cast<U32>(_mm512_mask_broadcast_i32x4(
      _mm512_broadcast_i32x4(load_16(first.rests)), 0xff00, load_16(last.rests)));
  const U32 shifts = {0, 0, 0, 0, 4, 4, 4, 4, 0, 0, 0, 0, 4, 4, 4, 4};
  const auto rests = reinterpret_cast<__m512i>((reinterpret_cast<U8>(nibbles >> shifts) & 15) - 8);
  const I32 fractions =
      lanes(_mm512_mask_set1_epi32(raw(splat(first_fraction)), 0xff00, last_fraction));
  const auto scaled = [&](__m512i pairs) RUNTIME_INLINE {
    return raw(multiply_fractions(multiply_bytes(splat(0x10011001), lanes(pairs)), fractions));
  };
  return lanes(_mm512_packs_epi16(scaled(_mm512_unpacklo_epi8(rests, codes)),
                                  scaled(_mm512_unpackhi_epi8(rests, codes))));
}
#else
RUNTIME_INLINE inline I32 high_bytes(I32 low, I32 high) {
  return reinterpret_cast<I32>(reinterpret_cast<U16>(low) >> 8 |
                               (reinterpret_cast<U16>(high) & 0xff00));
}

RUNTIME_INLINE inline I32 scaled_codes(const Q8Block& block, int32_t fraction,
                                       const Q8Block& /*last*/, int32_t /*last_fraction*/) {
  const auto codes = load_unaligned<__m256i>(block.codes);
  const auto nibbles = reinterpret_cast<U32>(_mm256_broadcastsi128_si256(load_16(block.rests)));
  const U32 shifts = {0, 0, 0, 0, 4, 4, 4, 4};
  const auto rests = reinterpret_cast<__m256i>((reinterpret_cast<U8>(nibbles >> shifts) & 15) - 8);
  const auto scaled = [&](__m256i pairs) RUNTIME_INLINE {
    return raw(
        multiply_fractions(multiply_bytes(splat(0x10011001), lanes(pairs)), splat(fraction)));
  };
  return lanes(_mm256_packs_epi16(scaled(_mm256_unpacklo_epi8(rests, codes)),
                                  scaled(_mm256_unpackhi_epi8(rests, codes))));
}
#endif

// Compared as integers, so that a NaN is the largest.
RUNTIME_INLINE inline I32 larger_size(I32 size, F32 x) {
  const I32 other = as_int(magnitude(x));
  return size > other ? size : other;
}

// What a weight's byte of 1 stands for, in `count` blocks that lie `stride` apart.
template <Codes C>
RUNTIME_INLINE inline F32 weight_unit(const UnpackedBlock<C>* blocks, ptrdiff_t count,
                                      ptrdiff_t stride, float reach) {
  I32 peak{};
  for (ptrdiff_t index = 0; index < count; ++index, blocks += stride) {
    unroll<C.groups()>([&]<int Group>() RUNTIME_INLINE {
      if constexpr (C.has_minimum) {
        const F32 minimum = blocks->minimum(Group);
        peak = larger_size(peak, minimum);
        peak = larger_size(peak, multiply_subtract(blocks->scale(Group), splat(reach), minimum));
      } else {
        peak = larger_size(peak, blocks->scale(Group));
      }
    });
  }
  return as_float(peak) * ((C.has_minimum ? 1 : reach) * (1.0F / 127));
}

// 256 over a unit: weights are worked out in halves, with 8 bits of fraction.
RUNTIME_INLINE inline F32 fixed_inverse(F32 unit) { return unit > 1e-30F ? 256 / unit : F32{}; }

// Calls `store(step, bytes)`. The halves wrap, and only their end must fit.
template <Codes C, class Store>
RUNTIME_INLINE inline void round_weights(const UnpackedBlock<C>& block, F32 inverse,
                                         Store&& store) {
  constexpr uint16_t kHalf = 128;
  unroll<C.groups()>([&]<int Group>() RUNTIME_INLINE {
    const U16 scale =
        low_half_twice(multiply_add(block.scale(Group), inverse, splat(kWholeNumbers)));
    U16 offset = kHalf - scale * static_cast<uint16_t>(C.zero);
    if constexpr (C.has_minimum) {
      offset = low_half_twice(
          multiply_subtract(block.minimum(Group), inverse, splat(kWholeNumbers + kHalf)));
    }
#pragma GCC unroll 8
    for (int step = Group * C.group / 4; step < (Group + 1) * C.group / 4; ++step) {
      const auto codes = reinterpret_cast<U16>(block.codes(step));
      store(step, high_bytes(reinterpret_cast<I32>((codes & 255) * scale + offset),
                             reinterpret_cast<I32>((codes >> 8) * scale + offset)));
    }
  });
}

// One run of up to kLanes input rows. Returns their units, and calls `store(row, index, bytes)` for
// each vector of bytes.
template <class Store>
RUNTIME_INLINE inline F32 round_rows(const uint8_t* const* rows, ptrdiff_t count, ptrdiff_t from,
                                     ptrdiff_t blocks, Store&& store) {
  const auto each_block = [&](ptrdiff_t step, auto visit) RUNTIME_INLINE {
    for (ptrdiff_t row = 0; row < count; ++row) {
      const Q8Block* run = reinterpret_cast<const Q8Block*>(rows[row]) + from;
#pragma GCC unroll 8
      for (ptrdiff_t block = 0; block < kRunBlocks; block += step) {
        if (block < blocks) visit(run, row, block);
      }
    }
  };
  // A lane is a row here, so that one division serves them all.
  float scales[kRunBlocks][kLanes];
  unroll<kRunBlocks>([&]<int Block>() RUNTIME_INLINE { store_unaligned(scales[Block], F32{}); });
  each_block(1, [&](const Q8Block* run, ptrdiff_t row, ptrdiff_t block)
                    RUNTIME_INLINE { scales[block][row] = run[block].scale; });
  I32 largest{};
  for (const float* block : scales) largest = larger_size(largest, load_floats(block));
  // Times 2^15, as a fraction is, and over 16, as the codes come in sixteenths.
  const F32 inverse = as_float(largest) > 1e-33F ? 2048 / as_float(largest) : F32{};
  int32_t fractions[kRunBlocks][kLanes];
  for (int block = 0; block < kRunBlocks; ++block) {
    const F32 whole = multiply_add(load_floats(scales[block]), inverse, splat(kWholeNumbers));
    store_unaligned(fractions[block], low_half_twice(whole));
  }
  each_block(kVectorBlocks, [&](const Q8Block* run, ptrdiff_t row, ptrdiff_t block) RUNTIME_INLINE {
    // A block past the end has a fraction of 0.
    const ptrdiff_t last = block + kVectorBlocks - 1;
    store(row, block / kVectorBlocks,
          scaled_codes(run[block], fractions[block][row], run[lesser(last, blocks - 1)],
                       fractions[last][row]));
  });
  return as_float(largest);
}

// Runs of bytes with a zero of 0 or 128, which the rows' units follow.
template <int Zero>
struct ByteRows {
  static size_t run_bytes(ptrdiff_t rows, int /*blocks*/) {
    return rows * kRunBlocks * kBlockColumns + round_up<size_t>(rows * sizeof(float), kCacheLine);
  }
  static float* units(const RowRun& run) {
    return reinterpret_cast<float*>(run.at(kRunBlocks / kVectorBlocks, 0));
  }

  static void convert(const uint8_t* const* rows, int from, int blocks, RowRun target) {
    for (ptrdiff_t first = 0; first < target.count; first += kLanes) {
      const auto store = [&](ptrdiff_t row, ptrdiff_t step, I32 bytes) RUNTIME_INLINE {
        *target.at(step, first + row) = Zero == 0 ? bytes : centred(bytes);
      };
      const ptrdiff_t count = lesser<ptrdiff_t>(kLanes, target.count - first);
      store_unaligned(units(target) + first,
                      blocks == kRunBlocks
                          ? round_rows(rows + first, count, from, kRunBlocks, store)
                          : round_rows(rows + first, count, from, blocks, store));
    }
  }
};

}  // namespace runtime::RUNTIME_ISA
